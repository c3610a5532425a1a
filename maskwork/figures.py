"""The figures that judge a classifier, by their keys, as they are called in words."""

FIGURE_NAMES = {
    "top1": "top-1",
    "top5": "top-5",
    "exact_match": "exact match",
    "map": "mAP",
    "balanced_accuracy": "balanced accuracy",
    "macro_f1": "macro F1",
    "auc": "AUC",
}
