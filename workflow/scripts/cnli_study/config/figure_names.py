"""The names of a study's figures, which the DAG needs without importing matplotlib."""

from cnli_study.config.schema import Experiment


def assign_suite_figure_names(study: Experiment) -> dict[str, str]:
    """Map each suite's name to the name of its figure.

    A suite gets the name in its `figure` key, such as one of the paper's figure names, unless that
    name is reserved or an earlier suite has it. The default is `suite_NAME`.
    """
    names: dict[str, str] = {}
    for suite in study.suites:
        reserved = {*names.values(), "figure1", "contrasts", "learning_curves", "sweep", "models"}
        requested_name = suite.figure if suite.figure not in reserved else None
        names[suite.name] = requested_name or f"suite_{suite.name}"
    return names


def list_model_figure_names(study: Experiment) -> list[str]:
    """Return the unqualified names of the figures that are drawn once for each model."""
    optional_figures = {"contrasts": study.contrasts, "sweep": study.sweep}
    enabled_names = [name for name, setting in optional_figures.items() if setting]
    return [
        "figure1",
        *assign_suite_figure_names(study).values(),
        "learning_curves",
        *enabled_names,
    ]


def qualify_figure_name(name: str, study: Experiment, model: str) -> str:
    """Return `name` for the first model's figure, and `MODEL/name` for any other model's."""
    return f"{model}/{name}" if model in [entry.name for entry in study.models[1:]] else name


def list_figure_names(study: Experiment) -> list[str]:
    """Return the qualified names of all figures, including the one that compares models."""
    models = [entry.name for entry in study.models] or [""]
    names = [
        qualify_figure_name(name, study, model)
        for model in models
        for name in list_model_figure_names(study)
    ]
    if models[1:] and study.contrasts:
        names.append("models")
    return names
