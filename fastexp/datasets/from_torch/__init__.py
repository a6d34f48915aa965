"""`dataset=torch`: any map-style Datasets, with any model and any loss."""
