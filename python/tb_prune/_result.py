"""What the commands return."""

from typing import Any

_HEADLINE_KEYS = (
    "name",
    "output",
    "ok",
    "text",
    "bytes",
    "perplexity",
    "dense_perplexity",
    "pruned_perplexity",
    "kl",
    "kl_divergence",
    "kl_p99",
    "bits_per_weight",
    "tasks",
    "gate",
    "estimate",
)


class Result(dict[str, Any]):
    """A dict with all that `--json` prints. Its `repr` has only the headline figures, and `dict(result)` shows all."""

    def __repr__(self) -> str:
        shown = {key: self[key] for key in _HEADLINE_KEYS if self.get(key) is not None}
        if self.get("verdict"):
            shown["verdict"] = self["verdict"]["summary"]
        if self.get("problems"):
            shown["problems"] = self["problems"][:3]
        if "models" in self:
            shown["models"] = [Result(own) for own in self["models"]]
        figures = "".join(f"{key}={_brief(value)}, " for key, value in shown.items())
        return f"Result({figures}{len(self)} keys)"


def _brief(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else repr(value)
