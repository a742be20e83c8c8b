"""No name that a release offered may vanish."""

from pathlib import Path

from release.public_names import public_names


def test_every_released_name_is_still_offered(tmp_path):
    released = {name for path in Path(__file__).parent.glob("*.txt") for name in path.read_text("utf-8").splitlines()}
    assert "primitive activation_patching" in released
    assert sorted(released - public_names(tmp_path)) == []
