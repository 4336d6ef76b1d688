"""Questions to a source: SQL, signals, aligned tables, TF, images and points."""
