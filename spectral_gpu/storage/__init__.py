"""The model file: an ``.npz`` of named arrays and one JSON description, with no pickle. See docs/models.md."""
