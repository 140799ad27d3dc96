from collections import Counter
from pathlib import Path

import pytest

from cascade_hqp.core.errors import InputError
from cascade_hqp.core.phrases import parse_class_phrases
from cascade_hqp.synthesis.prompts import sample_classes
from cascade_hqp.synthesis.recipe import read_recipe

RECIPES = Path(__file__).parents[2] / "hub_datasets"
# FluxVOC's instances in Table 2 of the paper, in VOC's alphabetical order.
TABLE_2 = [1248, 1116, 1519, 1499, 1904, 1162, 2797, 1612, 3344, 1205]
TABLE_2 += [1151, 2514, 1420, 1197, 10914, 2603, 1374, 1213, 1398, 1206]


def test_flux_voc_samples_classes_in_the_proportions_of_table_2():
    recipe = read_recipe(RECIPES / "flux_voc")
    weights = [recipe.weights.get(name, 1) for name in recipe.classes]

    class_counts = Counter(label for seed in range(recipe.count) for label in sample_classes(weights, seed))

    fractions = [class_counts[label] / class_counts.total() for label in range(20)]
    assert fractions == pytest.approx([count / sum(TABLE_2) for count in TABLE_2], abs=0.017)


@pytest.mark.parametrize(("name", "count", "classes"), [("flux_voc", 10_000, 20), ("flux_coco", 80_000, 80)])
def test_recipes_have_paper_sizes_and_three_tiers(name, count, classes):
    recipe = read_recipe(RECIPES / name)

    assert (recipe.count, len(recipe.classes)) == (count, classes)
    assert len({recipe.weights.get(name, 1) for name in recipe.classes}) == 3
    assert "not the authors' release" in recipe.description


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_class_names_stay_strings_in_each_encoding(encoding, tmp_path):
    text = "classes: [no, 007, crème=cream]\r\nthreshold: 3e-1\r\nlanguage_model: null\r\n"
    (tmp_path / "recipe.yaml").write_bytes(text.encode(encoding))

    recipe = read_recipe(tmp_path)

    assert recipe.classes == {"no": "no", "007": "007", "crème": "cream"}
    assert (recipe.threshold, recipe.language_model) == (0.3, None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "at least `classes"),
        ("classes: [cat", "line 1"),
        ("classes: [cat]\ncuont: 5", "Unknown setting `cuont`"),
        ("classes: [cat]\ncount: many", "count: .*valid integer"),
        ("classes: [cat]\nwidth: 100000", "width: .*4096, got"),
        ("classes: [[cat]]", "`classes` must be a list"),
        ("classes: [cat]\ntiers: {a: {weight: 2, classes: [dog]}}", "'dog' has a weight"),
        ("classes: [cat]\ntiers: {a: {weight: 0, classes: [cat]}}", "weight: .*greater than 0"),
        ("classes: [cat]\ntiers: {a: {classes: [cat]}}", "weight: Field required"),
        ("classes: [cat]\ntiers: [cat]", "each with a `weight`"),
        ("classes: [cat]\nthreshold: 30", "threshold: .*equal to 1"),
        ("classes: [cat]\ncard: ../notes.md", "in the recipe's directory"),
    ],
)
def test_invalid_recipe_error_names_file_and_cause(text, message, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=f"(?s)mine.yaml.*{message}"):
        read_recipe(tmp_path / "mine.yaml")


def test_parses_class_phrases():
    expected = {"hot_dog": "hot dog", "tv": "flat screen", "pottedplant": "potted plant"}
    assert parse_class_phrases(" hot_dog , tv = flat  screen,pottedplant,") == expected
    for text, message in [
        ("cat,Cat", "same name"),
        ("a=x,b=x", "same phrase"),
        (",", "from 1"),
        ("=x", "not a"),
    ]:
        with pytest.raises(InputError, match=message):
            parse_class_phrases(text)
