"""Pictures in, tensors out: images, folders, lists, copies and masks."""
