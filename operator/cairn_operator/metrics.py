"""The operator's gauges, as they are at a scrape."""

from collections.abc import Iterator, Mapping, Sequence

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from cairn_crds.status import Condition
from cairn_operator.catalog_publisher import CatalogPublisher, ObjectKey
from cairn_operator.leadership import Leadership

Conditions = Mapping[ObjectKey, Sequence[Condition]]


class Gauges(Collector):
    def __init__(self, leadership: Leadership, publisher: CatalogPublisher, by_kind: Mapping[str, Conditions]) -> None:
        self._leadership, self._publisher, self._by_kind = leadership, publisher, by_kind

    def collect(self) -> Iterator[GaugeMetricFamily]:
        publisher = self._publisher
        yield GaugeMetricFamily("cairn_operator_leader", "Whether this operator has the Lease.", publisher.leads)
        if self._leadership.stands_by:  # The alerts would take its silence for a fault.
            return
        yield GaugeMetricFamily(
            "cairn_operator_catalog_published", "Whether Redis has the operator's catalog.", publisher.published
        )
        labels = ["kind", "resource", "condition", "reason"]
        family = GaugeMetricFamily("cairn_operator_condition", "Whether a resource's condition is true.", labels=labels)
        for kind, resources in self._by_kind.items():
            for key, conditions in resources.items():
                for one in conditions:
                    family.add_metric([kind, str(key), one.type, one.reason], one.status == "True")
        yield family
