"""Objects that were drawn on images: COCO, LabelMe, YOLO and Kaggle's run lengths."""
