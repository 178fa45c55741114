"""Labels that the model cannot find: those with no image, and those of classes that it lacks."""

from collections import Counter
from dataclasses import replace

from trtbuild.evaluation.dataset import Dataset, ModelInfo, some


def settle(dataset: Dataset, model_info: ModelInfo, *, strict: bool) -> Dataset:
    """Report them. They stay, to count as missed, only if `strict`."""
    known, notes = len(model_info.names), list(dataset.notes)
    fate = "They count as missed." if strict else "They are not scored: --strict counts them as missed."
    labels = (x.label for example in dataset.examples for x in example.annotations if not x.crowd)
    if lacking := Counter(label for label in labels if label >= known):
        names = some(repr(dataset.names[label]) for label, _ in lacking.most_common())
        notes.append(f"The model has no class named {names}, with {lacking.total()} label(s). {fate}")
    if dataset.orphans:
        count = sum(len(orphan.annotations) for orphan in dataset.orphans)
        files = some((orphan.image.name for orphan in dataset.orphans), 3)
        notes.append(f"There is no image for {files}, with {count} label(s). {fate}")
    if strict:
        return replace(dataset, notes=notes, strict=True)
    examples = [
        replace(example, annotations=[x for x in example.annotations if x.label < known])
        for example in dataset.examples
    ]
    return Dataset([x for x in examples if x.annotations or model_info.detector], model_info.names, notes)
