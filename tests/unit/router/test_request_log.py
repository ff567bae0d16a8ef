from cairn_engines.wire import CHAT_PATH
from cairn_router.conversation.cache_misses import Diagnosis
from cairn_router.conversation.editor import Prepared
from cairn_router.conversation.matching import match_turn
from cairn_router.conversation.turn import Turn
from cairn_router.protocol.reply import Reply
from cairn_router.telemetry.request_log import RequestLog
from cairn_store.catalog import ADMIN, Deployment
from cairn_store.conversations import Conversation
from tests.rigs.messages import answer, user


def after_a_long_turn():
    body = {"messages": [user("hi"), answer("Hello."), user("word" * 9000)]}
    turn = Turn.read("r", CHAT_PATH, {}, body, ADMIN, Deployment("m", (), ""))
    reply = turn.chain.links[1]
    padded = Conversation("c", "w", reply.digest, tokens=100_000, size=reply.size, head=turn.chain.system.digest)
    log = RequestLog(turn)
    log.sent("w", None, match_turn(turn, (reply.digest, padded)), Prepared(body), Diagnosis("hit"))
    return log


def test_the_new_message_of_a_request_that_is_left_is_charged_however_long_the_turn_before_was():
    log = after_a_long_turn()
    log.counted(9020, 9020)
    assert 9000 <= log.usage()[0] <= 9020


def test_a_prompt_is_all_computed_if_its_reply_does_not_count_cached_tokens():
    log, reply = after_a_long_turn(), Reply(chat=True)
    reply.add_whole({"usage": {"prompt_tokens": 109_000, "completion_tokens": 1}})
    log.replied(reply)
    assert log.usage()[0] == log.bill().computed_tokens == 109_000
