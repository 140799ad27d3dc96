from cascade_hqp.io.file_names import escape_file_name, fold_file_name, is_utf8_file_name


def test_escapes_only_invalid_bytes():
    name = b"caf\xe9 \xc3\xa4.png".decode(errors="surrogateescape")

    assert not is_utf8_file_name(name)
    assert escape_file_name(name) == "caf%E9 ä.png"
    assert is_utf8_file_name("caf%E9 ä.png")


def test_folds_case_and_unicode_form():
    assert fold_file_name("Ka\u0308fer.JPG") == "käfer.jpg"
