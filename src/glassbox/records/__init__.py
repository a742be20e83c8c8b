"""The types of all that an investigation stores. Each one dumps to the JSON of `docs/formats.md`."""
