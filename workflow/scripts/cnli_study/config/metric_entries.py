"""The entries of a suite's `metrics`: a name, or a mapping that adds a direction or a margin."""

from typing import Any, Self

from pydantic import PositiveFloat, model_serializer, model_validator

from cnli_study.config.fields import Name, StrictModel
from cnli_study.stats.metrics import METRICS, Metric, get_metric


class MetricEntry(StrictModel):
    """A built-in metric, or a score that the learner returns under `name`."""

    name: Name
    lower_is_better: bool | None = None
    margin: PositiveFloat | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_name(cls, entry: Any) -> Any:
        return entry if isinstance(entry, dict | cls) else {"name": entry}

    @model_validator(mode="after")
    def _check_built_in_metric(self) -> Self:
        if not (metric := METRICS.get(self.name)):
            return self
        if self.lower_is_better == metric.higher_is_better:
            direction = "higher" if metric.higher_is_better else "lower"
            raise ValueError(
                f"`lower_is_better` contradicts `{self.name}`, where {direction} is better"
            )
        if metric.bounds and self.margin and self.margin >= 1:
            raise ValueError(
                f"`margin` of `{self.name}` must be less than 1; got {self.margin:g}. One "
                "percentage point is 0.01"
            )
        return self

    @model_serializer
    def _abbreviate(self) -> Any:
        settings = {key: value for key, value in self if value is not None}
        return settings if len(settings) > 1 else self.name

    @property
    def metric(self) -> Metric:
        """The metric that the entry declares."""
        return get_metric(self.name, self.lower_is_better)
