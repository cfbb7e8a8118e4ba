"""What the packages that build on the data need beyond the manual's names."""

from purenet.data.augment._transforms import augmented, changes_targets, for_loss, label_checks

__all__ = ["augmented", "changes_targets", "for_loss", "label_checks"]
