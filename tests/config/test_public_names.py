import rayft


def test_weighted_sources_with_their_own_columns_can_be_written_with_public_names():
    source = rayft.Source(path="a.csv", weight=2, columns=rayft.Columns(text="body"))
    settings = ["model.name=org/model", "data.train=[{path: a.csv, weight: 2, columns: {text: body}}, b.csv]"]
    assert rayft.load_config(None, settings).data == rayft.DataConfig(train=(source, "b.csv"))
    assert {"Source", "Columns"} <= set(rayft.__all__)
