"""From a model and its batches to reports, and from those to where they are written."""
