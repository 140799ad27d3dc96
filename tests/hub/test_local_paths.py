import pytest

from cascade_hqp.hub.local_paths import redact_file_name, redact_settings, redact_text


@pytest.mark.parametrize(
    "path",
    ["/home/ann/sam", "/Users/Ann Lee/a/b", r"C:\Users\ann\sam.pth", "~/work/acme", "file:///mnt/acme/a"],
)
def test_redacts_paths_in_card(path, monkeypatch):
    monkeypatch.setenv("HOME", "/Users/Ann Lee")
    assert redact_text(f"From `{path}`, {path} too") == "From `local-path`, local-path too"


@pytest.mark.parametrize(
    "text",
    ["https://huggingface.co/home/sam", "[it](/spaces/me/x)", "data/*/tmp/a", "/m/01g317", "and/or </tmp/b>"],
)
def test_keeps_urls_and_relative_paths(text):
    assert redact_text(text) == text


def test_redacts_paths_in_settings():
    public = {"backbone_name": "facebook/dinov2-small", "id2label": {"0": "/m/01g317"}, "size": [1, "a/b"]}
    local = {"backbone_name": "../dino", "backbone_config": {"_name_or_path": "D:/x"}, "data": ["/srv9/a b"]}

    assert redact_settings(public) == public
    assert redact_settings(local) == {
        "backbone_name": None,
        "backbone_config": {"_name_or_path": ""},
        "data": [None],
    }


def test_redacts_directories_outside_dataset():
    names = [r"C:\Users\ann\a.jpg", "../../a.jpg", "Users/ann/set/a.jpg", "home/a.jpg", "train/cam/a.jpg"]
    assert list(map(redact_file_name, names)) == ["a.jpg"] * 3 + names[3:]
