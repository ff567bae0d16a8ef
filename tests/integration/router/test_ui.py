"""The dashboard, in a real Chromium, over real routers."""

import asyncio
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import urlencode

import pytest
import redis
import requests
from playwright.sync_api import expect

from cairn_cli.processes import free_ports
from cairn_router.api.ui.reasons import REASONS, reason_of
from cairn_store.catalog import Catalog, Deployment, Limits, TeamEntry, WorkerEntry, key_digest, publish_catalog
from cairn_store.connection import Connection
from cairn_store.requests import Change, Phases, RequestRecord, save_request
from tests.rigs.agent import Agent, Engines, sdk
from tests.rigs.browser import chromium, enter_key
from tests.rigs.scripted_worker import scripted_worker
from tests.rigs.services import cairn_up, eventually, manifest, redis_server, service, team

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)

SEARCH, OTHER, IDLE = (f"the-key-of-the-team-{name}" for name in ("search", "other", "idle"))


def markup(place):
    return f"""<img src=x onerror="document.title='{place}'"><marquee>{place}</marquee>"""


@pytest.fixture(scope="module")
def served():
    limited = team(
        "search", SEARCH, requests_per_minute=600, uncached_input_tokens_per_minute=9000, tokens_per_month=9500
    )
    others = [*team("other", OTHER), *team("idle", IDLE, models=["absent"])]
    engine = {"type": "llamacpp", "args": ["--threads=1"]}
    model = manifest(model={"aliases": [markup("alias")]}, engine=engine, decode={"replicas": 1})
    with cairn_up(model, *limited, *others) as up:
        yield up


@pytest.fixture(scope="module")
def records(served):
    """Of the team search's one conversation. The team other has a newer one."""
    agent = Agent(served.url, headers={"x-api-key": SEARCH})
    steps = [agent.say(call=True), agent.give_result(1200)]
    Engines(served).settled()
    steps.append(agent.say(call=True))
    agent.messages[3]["content"] = "[pruned]"
    steps.append(agent.give_result(max_tokens=1))
    ask(served.url, OTHER)
    headers = {"x-api-key": SEARCH}
    return [requests.get(f"{served.url}/admin/requests/{step.id}", headers=headers).json() for step in steps]


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def visit(browser):
    """Whatever a test does, the page must stay on its origin, keep the key out of URLs, and break no rule."""
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    page.clock.install()
    urls, complaints, allowed = [], [], {}
    page.on("request", lambda request: urls.append(request.url))
    page.on("framenavigated", lambda frame: urls.append(frame.url))
    page.on("pageerror", lambda error: complaints.append(str(error)))
    page.on("console", lambda message: complaints.append(message.text))

    def open_page(url, key=None, viewport=None, **fragment):
        allowed[url] = key
        if viewport:
            page.set_viewport_size(viewport)
        page.goto(f"{url}/ui#{urlencode(fragment)}")
        if key:
            enter_key(page, key)
            expect(page.locator("#dashboard")).to_be_visible()
        return page

    yield open_page
    page.close()
    [(origin, key)] = allowed.items()
    assert [url for url in urls if not url.startswith(f"{origin}/") or (key or SEARCH) in url] == []
    assert [text for text in complaints if not text.startswith("Failed to load resource")] == []


def ask(url, key, model="scripted", text="Hello", **options):
    completions = sdk(url, key).chat.completions.with_raw_response
    raw = completions.create(model=model, messages=[{"role": "user", "content": text}], max_tokens=1, **options)
    return raw.headers["x-request-id"]


def after_refreshes(page, condition):
    """Brings the page's own timer forward, until the condition holds."""
    eventually(lambda: condition() or page.clock.fast_forward(5000), every_s=0.5)


def in_redis(url, *calls):
    async def run():
        connection = Connection(url)
        for call, *arguments in calls:
            await call(connection, *arguments)
        await connection.close()

    # Playwright has this thread's event loop.
    with ThreadPoolExecutor() as pool:
        pool.submit(asyncio.run, run()).result()


@contextmanager
def router_over(catalog):
    """A router with no key, and its Redis's URL."""
    port, health_port = free_ports(2)
    flags = ["--host", "127.0.0.1", "--port", port, "--health-port", health_port, "--no-auth"]
    with redis_server() as url:
        in_redis(url, (publish_catalog, catalog))
        with service([sys.executable, "-m", "cairn_router", *flags], port, None, {"CAIRN_REDIS_URL": url}) as router:
            yield router.wait_for("/v1/models"), url
            if router.process.poll() is None:
                router.process.kill()


def test_the_page_needs_no_key_and_allows_nothing_from_outside(served):
    page = requests.get(f"{served.url}/ui/")
    policy = dict(rule.split(" ", 1) for rule in page.headers["content-security-policy"].split("; "))
    assert (page.status_code, page.url, policy["default-src"]) == (200, f"{served.url}/ui", "'none'")
    assert set(policy.values()) == {"'none'", "'self'", "'script'"}
    assert {requests.get(f"{served.url}/ui/{name}").status_code for name in ("routes.py", "absent.js")} == {404}


def test_a_key_is_asked_for_checked_kept_and_forgotten(served, visit):
    page = visit(served.url)
    expect(page.get_by_label("API key")).to_be_focused()
    expect(page.locator("#key-problem")).to_be_empty()
    for wrong, said in [("wrong", "The API key is not valid."), ("ключ", "a character that no key has")]:
        enter_key(page, wrong)
        expect(page.locator("#key-problem")).to_contain_text(said)
        expect(page.locator("#dashboard")).to_be_hidden()

    enter_key(page, f" {SEARCH} ")
    expect(page.locator("#caller")).to_have_text("Team search")
    page.reload()
    expect(page.locator("#caller")).to_have_text("Team search")
    page.get_by_role("button", name="Forget key").click()
    expect(page.get_by_label("API key")).to_be_visible()
    assert "search" not in page.content()
    assert page.evaluate("[sessionStorage.length, localStorage.length, document.cookie]") == [0, 0, ""]


def test_the_timeline_shows_the_records(served, records, visit):
    page = visit(served.url, served.admin_key, conversation=records[2]["id"])
    turns = page.locator("#timeline li")
    expect(turns).to_have_count(4)
    longest = max(record["prompt_tokens"] for record in records)
    for turn, record in zip(turns.all(), records, strict=True):
        ahead, waited = record["ahead_tokens"], record["waited_tokens"]
        parts = {"reused": record["prompt_tokens"] - waited - ahead, "ahead": ahead, "waited": waited}
        *tokens, first_token = turn.locator("[data-figure]").all_text_contents()
        assert tokens == [f"{count:,}" for count in parts.values()]
        assert float(first_token.removesuffix(" s")) == pytest.approx(record["seconds"]["first_token"], abs=0.051)
        scale = turn.locator(".bar").bounding_box()["width"] / longest
        drawn = {part.get_attribute("class"): part.bounding_box()["width"] for part in turn.locator(".bar > *").all()}
        assert drawn == pytest.approx({name: count * scale for name, count in parts.items() if count}, abs=3)
    assert records[2]["ahead_tokens"] > 1200
    expect(turns.locator(".cause")).to_have_text(["First turn", "Cache hit", "Cache hit", "History edited"])
    expect(turns.last).to_contain_text("Its history was edited at messages[3] (tool)")
    expect(page.locator(".worker")).to_have_text([re.compile(r"scripted-decode-0decode · \d+ requestsReady")])
    expect(page.locator("#teams tbody tr")).to_have_count(3)

    page.get_by_label("Team", exact=True).select_option("search")
    expect(page.locator("#conversations li")).to_have_count(1)
    waited, floor = (sum(record[name] for record in records[1:]) for name in ("waited_tokens", "floor_tokens"))
    expect(page.locator(".figure").first).to_have_text("4")
    assert float(page.locator(".figure").nth(2).text_content()) == pytest.approx(waited / floor, abs=0.006)


def test_a_team_sees_only_its_own_with_its_usage_beside_its_limits(served, records, visit):
    page = visit(served.url, SEARCH)
    expect(page.locator("#conversations li")).to_have_count(1)
    uncached, output = (sum(record[name] for record in records) for name in ("waited_tokens", "completion_tokens"))
    usage = ["4 of 600", f"{uncached:,} of 9,000", f"{output:,}no limit", "1no limit"]
    expect(page.locator("#teams td")).to_have_text(usage)
    expect(page.locator("#models")).to_contain_text(f"also {markup('alias')} · 4 requestsServing")
    expect(page.locator(".worker")).to_have_count(0)
    expect(page.locator("#problem")).to_be_empty()
    assert not re.search(r'"other"|"idle"', page.content())

    page.goto(f"{served.url}/ui#team=other")
    expect(page.locator("#problem")).to_contain_text("needs the admin key")
    expect(page.locator("#conversations li")).to_have_count(0)
    page.get_by_label("Team", exact=True).select_option("search")
    expect(page.locator("#conversations li")).to_have_count(1)


def test_usage_is_shown_beside_the_budget_and_divided_as_chosen(served, records, visit):
    ask(served.url, OTHER, user=markup("u")[:60])
    page = visit(served.url, served.admin_key)
    prompt, computed, output = (
        sum(record[name] for record in records) for name in ("prompt_tokens", "waited_tokens", "completion_tokens")
    )
    figures = [f"{count:,}" for count in (4, prompt - computed, computed, output, computed + output)]
    search = page.locator("#usage [data-key=search]")
    expect(search.locator("th")).to_have_text(["search", "scripted"])
    expect(search.locator("td")).to_have_text([*figures[:-1], f"{figures[-1]} of 9,500", *figures])
    page.get_by_label("Rows").select_option("key")
    expect(search.locator("th")).to_have_text(["search", "key-0"])
    page.get_by_label("Rows").select_option("user")
    expect(search.locator("th")).to_have_text(["search", "No user"])
    expect(page.locator("#usage [data-key=other]")).to_contain_text(markup("u")[:60])
    page.get_by_label("Team", exact=True).select_option("search")
    expect(page.locator("#usage tbody")).to_have_count(1)
    page.get_by_role("button", name="Forget key").click()
    expect(page.locator("#usage")).to_be_empty()


def test_a_team_with_nothing_is_told_so(served, visit):
    page = visit(served.url, IDLE)
    expect(page.locator("#models")).to_contain_text("No model is served for this team")
    expect(page.locator("#conversations")).to_contain_text("No requests in the last hour")
    expect(page.locator("#usage")).to_contain_text("No usage this month")
    expect(page.locator(".figure")).to_have_text(["0", *["\N{EN DASH}"] * 3])


def test_the_keyboard_chooses_and_a_refresh_keeps_the_choice(served, records, visit):
    page = visit(served.url, served.admin_key)
    page.get_by_label("Order").focus()
    for pressed in ("Tab", "End"):
        page.keyboard.press(pressed)
    expect(page.locator("#timeline li")).to_have_count(4)
    chosen = page.locator(f"#conversations [data-key={records[0]['id']}] a")

    def refresh_with_a_new_conversation():
        newer = page.locator(f"#conversations [data-key={ask(served.url, OTHER)}]")
        after_refreshes(page, newer.count)
        expect(chosen).to_have_attribute("aria-current", "true")

    refresh_with_a_new_conversation()
    expect(chosen).to_be_focused()
    for pressed in ("Tab", "Tab", "Enter"):
        page.keyboard.press(pressed)
    opened = page.locator("#timeline details[open]")
    opened.locator("code").select_text()
    refresh_with_a_new_conversation()
    expect(opened.locator("summary")).to_be_focused()
    assert page.evaluate("String(getSelection())") == records[1]["id"]


def test_it_fits_a_narrow_screen_in_light_and_dark(served, records, visit):
    page = visit(served.url, served.admin_key, conversation=records[0]["id"])
    for width in (320, 870, 1160):
        page.set_viewport_size({"width": width, "height": 700})
        overflowing = "elements => elements.filter(one => one.scrollWidth > one.clientWidth).map(one => one.className)"
        assert page.locator("html, .card").evaluate_all(overflowing) == []
    for scheme, is_bright in [("light", True), ("dark", False)]:
        page.emulate_media(color_scheme=scheme)
        colours = page.evaluate("['backgroundColor', 'color'].map(name => getComputedStyle(document.body)[name])")
        assert [int(re.search(r"\d+", colour)[0]) > 128 for colour in colours] == [is_bright, not is_bright]


def test_markup_shows_as_text(served, visit):
    [real] = served.workers()
    worker = WorkerEntry(markup("worker"), real["url"], "decode", real["revision"], "cairn", model="scripted")
    model = Deployment(markup("model"), (worker,), served.worker_token, (markup("alias"),))
    catalog = Catalog((model,), (TeamEntry(markup("team"), (key_digest(OTHER),), (markup("alias"),)),))
    with router_over(catalog) as (router, redis_url):
        first = ask(
            router.url, OTHER, markup("alias"), markup("text"), extra_headers={"x-session-id": markup("header")}
        )
        edited = RequestRecord(markup("id"), time.time(), markup("team"), markup("model"), 200, conversation=first)
        edited.cause, edited.changed_message, edited.seconds.total = "history-edited", Change(1, markup("role")), 1
        in_redis(redis_url, (save_request, edited, 60))
        page = visit(router.url)

        def assert_text(panel, *places):
            for place in places:
                expect(page.locator(panel)).to_contain_text(markup(place))
            assert (page.title(), page.locator("marquee, [onerror]").count()) == ("Cairn", 0)

        assert_text("#models", "model", "alias", "worker")
        assert_text("#teams", "team", "alias")
        assert_text("#team", "team")
        assert_text("#conversations", "team", "model")
        assert_text("#timeline", "team", "model", "worker", "role", "id")
        assert not re.search("'text'|'header'", page.content()), "records hold nothing of a request's own"
        page.goto(f"{router.url}/ui#{urlencode({'conversation': markup('fragment'), 'since': markup('since')})}")
        assert_text("#timeline", "fragment")
        page.goto(f"{router.url}/ui#team=<marquee>error</marquee>")
        expect(page.locator("#problem")).to_contain_text("There is no team '<marquee>error</marquee>'")
        assert_text("#problem", "team")


def test_failures_a_cut_list_and_a_lost_router_are_told(visit):
    def record(name, status, cause, age_s=0, **seconds):
        phases = Phases(**{"total": 9} | seconds)
        named = {"conversation": "c", "worker": "w", "cause": cause, "seconds": phases}
        return RequestRecord(name, time.time() - age_s, "_admin", "m", status, **named)

    def with_tokens(one, waited, new):
        one.prompt_tokens, one.waited_tokens, one.floor_tokens = 9000, waited, new
        return one

    endings = [(503, None), (499, None), (400, "hit"), (503, "hit"), (499, "moved")]
    odd = [record(f"odd-{at}", *ending) for at, ending in enumerate(endings)]
    odd += [with_tokens(record("new", 200, "moved", first_token=8, prefill=7, transfer=0.1), waited=5040, new=5000)]
    odd += [with_tokens(record("old", 200, "moved", first_token=8, prefill=7), waited=9000, new=1000)]
    odd += [with_tokens(record("sent", 200, "moved", first_token=8, prefill=1, transfer=6), waited=5040, new=5000)]
    odd += [record("paused", 200, "evicted", first_token=8, room=7)]
    odd += [record("cut", 503, "evicted", first_token=1), record("queued", 200, "hit", first_token=8, queue=7)]
    old = [record(f"old-{at}", 200, "hit", age_s=600) for at in range(2000)]
    for one in old:
        one.conversation = one.id
    down = WorkerEntry("w", f"http://127.0.0.1:{free_ports(1)[0]}", "decode", "r", "cairn")
    with router_over(Catalog((Deployment("m", (down,), "token"),))) as (router, redis_url):
        in_redis(redis_url, *((save_request, one, 60) for one in [*odd, *old]))
        page = visit(router.url)
        expect(page.locator(".cause")).to_have_text([REASONS[reason_of(one)].label for one in odd])
        moved = [page.locator(f"#timeline [data-key={name}] .cause") for name in ("new", "old", "sent")]
        assert [one.text_content() for one in moved] == ["Mostly new tokens", "Changed worker", "Changed worker"]
        expect(page.locator("#timeline li").last).to_contain_text("Most of its wait was in the queue for w.")
        expect(page.locator("#timeline")).to_contain_text("Most of its wait was for room in a full KV cache.")
        expect(page.locator("#timeline")).to_contain_text("Its earlier turns are outside this period")
        expect(page.locator("#models .badge")).to_have_text(["No ready worker", "Not ready"])
        expect(page.locator("#coverage")).to_contain_text("Only the newest 2,000 requests are counted")
        page.get_by_label("Period").select_option("300")
        expect(page.locator("#coverage")).to_be_hidden()

        with redis.Redis.from_url(redis_url) as client:
            client.shutdown(nosave=True)
        after_refreshes(page, lambda: "Redis, which holds the records" in page.locator("#problem").text_content())
        router.process.kill()
        after_refreshes(page, lambda: "The router does not answer" in page.locator("#problem").text_content())
        expect(page.locator("#problem")).to_contain_text("These requests are as of")
        expect(page.locator("#timeline li")).to_have_count(len(odd))
        expect(page.locator("#models .badge")).to_have_text(["Unknown", "Unknown"])


@pytest.fixture(scope="module")
def crowded():
    """50,000 records of five busy teams, after a few of a quiet one."""

    def record(name, team, age_s, conversation=None):
        named = {"conversation": conversation or name, "cause": "hit", "seconds": Phases(first_token=1, total=2)}
        return RequestRecord(name, time.time() - age_s, team, "m", 200, **named)

    async def save(connection, records):
        for batch in range(0, len(records), 20):
            await asyncio.gather(*(save_request(connection, one, 3600) for one in records[batch : batch + 20]))

    busy = [record(f"req_{at}", f"busy-{at % 5}", 1000 - at / 100) for at in range(49_900)]
    slow = [record(f"req_slow{at}", "busy-0", 2000 - at, "req_slow0") for at in range(20)]
    quiet = [record(f"req_quiet{at}", "quiet", 3000) for at in range(80)]
    teams = [TeamEntry(name, (), ("*",)) for name in dict.fromkeys(one.team for one in [*busy, *quiet])]
    teams.append(TeamEntry("flood", (key_digest(OTHER),), ("*",), Limits(requests_per_minute=2, concurrent_requests=9)))
    with scripted_worker() as worker:
        model = Deployment("m", (WorkerEntry("w", worker.url, "decode", "r", "openai", model="scripted"),), "")
        with router_over(Catalog((model,), tuple(teams))) as (router, redis_url):
            in_redis(redis_url, (save, [*quiet, *slow, *busy]))
            yield router


def test_a_flood_shows_its_team_its_429s_and_the_limit_that_refused_them(crowded, visit):
    body, headers = {"model": "m", "messages": [{"role": "user", "content": "Hello"}]}, {"x-api-key": OTHER}
    responses = [requests.post(f"{crowded.url}/v1/chat/completions", json=body, headers=headers) for _ in range(12)]
    assert [response.status_code for response in responses] == [200] * 2 + [429] * 10
    page = visit(crowded.url, request=responses[-1].headers["x-request-id"])
    expect(page.locator("#teams tbody th").first).to_have_text(re.compile("^flood.*10 got 429 for requestsPerMinute$"))
    expect(page.locator("#teams td:has(.full)")).to_have_text(["2 of 2"])
    expect(page.locator("#timeline")).to_contain_text("It was refused with status 429, by the limit requestsPerMinute.")
    assert requests.get(f"{crowded.url}/admin/refusals?team=quiet", headers=headers).status_code == 403


def test_busy_teams_leave_a_quiet_one_its_figures(crowded, visit):
    page = visit(crowded.url)
    expect(page.locator("#teams [data-key=quiet] td").first).to_have_text("80no limit")
    expect(page.locator("#coverage")).to_contain_text("busy-0 from")
    expect(page.locator("#coverage")).not_to_contain_text("quiet")
    expect(page.locator("#since option")).to_have_text(["Last 5 minutes", "Last hour"])
    assert page.evaluate("scrollY") == 0


def test_an_old_request_is_found_by_its_id_among_its_conversations_turns(crowded, visit):
    page = visit(crowded.url)
    for typed in (" req_slow7 ", "req_absent"):
        page.get_by_label("Request id").fill(typed)
        page.keyboard.press("Enter")
        if "slow" in typed:
            expect(page.locator("#timeline li")).to_have_count(20)
            expect(page.locator("#timeline li[aria-current=true] details[open] code")).to_have_text("req_slow7")
    expect(page.locator("#timeline")).to_contain_text("No record of req_absent")
    page.locator("#conversations a").first.click()
    expect(page.locator("#timeline li")).to_have_count(1)


@pytest.mark.parametrize("name", ["request", "conversation"])
def test_on_a_phone_a_link_scrolls_to_its_turn_and_the_controls_fit_a_finger(crowded, visit, name):
    page = visit(crowded.url, viewport={"width": 375, "height": 667}, **{name: "req_slow15"})
    expect(page.locator("#timeline li[aria-current=true][data-key=req_slow15]")).to_be_in_viewport()
    assert min(one.bounding_box()["height"] for one in page.locator(":is(select, input, button):visible").all()) >= 44


def test_a_workers_restart_is_shown(served, records, visit):
    page = visit(served.url, served.admin_key)
    expect(page.locator(".worker")).not_to_contain_text("restart")
    served.child("cairn_worker").kill()
    after_refreshes(page, lambda: "1 restart, the last at" in page.locator(".worker").text_content())
