import pytest

from fenceproof.errors import InputError
from fenceproof.project.config import find_config, read_config

KERNEL = '[[kernel]]\npath = "k.ptx"\n'


def test_a_kernel_inherits_and_overrides_the_settings(tmp_path):
    text = f'model = "strict"\naccept = "bounded"\nnvcc_flags = "-DA -I\'b c\'"\n{KERNEL}{KERNEL}accept = "proved"\n'
    (tmp_path / "fenceproof.toml").write_text(text + "nvcc_flags = []\n")
    first, second = (target.settings for target in read_config(tmp_path / "fenceproof.toml").targets)
    assert (first.model, first.accept_bounded, first.nvcc_flags) == ("strict", True, ("-DA", "-Ib c"))
    assert (second.model, second.accept_bounded, second.nvcc_flags) == ("strict", False, ())


def test_the_nearest_configuration_within_the_repository_is_found(tmp_path):
    inner = tmp_path / "repository" / "package"
    inner.mkdir(parents=True)
    (inner / "pyproject.toml").write_text("[tool.ruff]\n")
    (tmp_path / "pyproject.toml").write_text(KERNEL.replace("kernel", "tool.fenceproof.kernel"))
    assert [target.pattern for target in read_config(find_config(inner)).targets] == ["k.ptx"]
    (inner.parent / ".git").mkdir()
    with pytest.raises(InputError, match="not found"):
        find_config(inner)


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("", None, "nothing to check"),
        ("format = 2\n" + KERNEL, 1, "`format`"),
        (KERNEL + KERNEL + "timout = 3\n", 5, "did you mean `timeout`"),
        (KERNEL + '[[kernel]]\nname = "k"\n', 3, "needs a `path`"),
        (KERNEL + 'accept = "unknown"\n', 3, '"proved" or "bounded"'),
        (KERNEL + 'nvcc_flags = "-D\'"\n', 3, "cannot be split"),
        (KERNEL + "nvcc_flags = [1]\n", 3, "list of strings"),
        ("[[kernel]]\npath = 3\n", 2, "must be a string"),
        ("[[kernel]\n", 1, "not valid TOML"),
    ],
)
def test_a_bad_configuration_names_its_line(tmp_path, text, line, cause):
    (tmp_path / "fenceproof.toml").write_text(text)
    with pytest.raises(InputError) as caught:
        read_config(tmp_path / "fenceproof.toml")
    assert caught.value.line == line
    assert cause in caught.value.cause
