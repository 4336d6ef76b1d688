"""`thadam definitions`, against git repositories on this machine."""

import os
import struct
import subprocess
from contextlib import closing

import pytest
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

import thadam_ros
from demo.messages import build
from support import T0
from support.bags import Message, db3, message, pose, write_db3
from support.pipelines import column, stored
from support.ros1 import write_ros1
from thadam_ros.system.git import Repository

ARM = "arm_msgs/msg/Arm"
RIGHT = "std_msgs/Header header\ngrip_msgs/Grip grip\nfloat32 speed\nfloat32 load\n"
WRONG = {
    "shorter": RIGHT.replace("float32 load\n", ""),
    "longer": RIGHT + "string note\n",
}
RENAMED = RIGHT.replace("speed", "effort")
INDEX = """repositories:
  arms:
    release: {packages: [arm_msgs]}
    source: {type: git, url: 'https://github.com/robots/arms.git', version: BRANCH}
  grip_msgs:
    source: {type: git, url: 'https://github.com/robots/grip.git', version: main}
"""


@pytest.fixture
def host(tmp_path, monkeypatch, no_workspace):
    """`host(name, branch, files)` commits to a folder that git takes for that GitHub repository."""
    settings = {
        "COUNT": "1",
        "KEY_0": f"url.{tmp_path}/hub/.insteadOf",
        "VALUE_0": "https://github.com/",
    }
    for key, value in settings.items():
        monkeypatch.setenv(f"GIT_CONFIG_{key}", value)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def commit(name, branch, files):
        (folder := tmp_path / f"hub/{name}.git").mkdir(parents=True, exist_ok=True)
        git = ["git", "-C", folder, "-c", "user.name=t", "-c", "user.email=t@localhost"]
        for step in (["init", "-q"], ["checkout", "-qB", branch]):
            subprocess.run([*git, *step], check=True)
        for path, text in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text)
        for step in (["add", "."], ["commit", "-qm", "m", "--allow-empty"]):
            subprocess.run([*git, *step], check=True)
        return folder

    manifest = {"src/x/package.xml": "<package><name>arm_msgs</name></package>"}
    for branch, text in {"renamed": RENAMED, **WRONG, "right": RIGHT}.items():
        commit("robots/arms", branch, manifest | {"src/x/msg/Arm.msg": text})
    commit(
        "robots/grip",
        "main",
        {"package.xml": "<name>grip_msgs</name>", "msg/Grip.msg": "float64 gap"},
    )
    lists = {"humble": "right", "iron": "longer", "noetic": "right"}
    files = {f"{d}/distribution.yaml": INDEX.replace("BRANCH", own) for d, own in lists.items()}
    commit("ros/rosdistro", "master", files)
    return commit


def arms(kind=Stores.ROS2_HUMBLE, start=T0):
    store = get_typestore(kind)
    store.register(
        get_types_from_msg("float64 gap", "grip_msgs/msg/Grip") | get_types_from_msg(RIGHT, ARM)
    )
    serialise = store.serialize_ros1 if kind is Stores.ROS1_NOETIC else store.serialize_cdr
    made = (build(ARM, {"speed": n, "load": 2.0, "grip": {"gap": 0.5}}, store) for n in range(5))
    return store, [
        Message("/arm", ARM, start + n, bytes(serialise(own, ARM))) for n, own in enumerate(made)
    ]


def speeds(bag):
    return thadam_ros.export(bag, ["s=/arm.speed"])["s"].to_pylist()


def test_a_fetch_brings_the_distros_version_and_its_dependencies(host, tmp_path, thadam):
    bag = db3(tmp_path / "my bag.db3", [pose(T0), *arms()[1]], distro="humble")
    status, _, errors = thadam("convert", bag, "-o", tmp_path / "out")
    assert (status, f"`thadam definitions '{bag}' --fetch`" in errors) == (3, True)
    status, out, _ = thadam("definitions", bag)
    assert (status, (tmp_path / "cache").exists()) == (3, False)
    assert [line.split()[2:] for line in out.splitlines()[2:]] == [
        ["no", "?"],
        ["yes", "ROS", "humble"],
    ]

    status, out, _ = thadam("definitions", bag, "--fetch")
    assert (status, "robots/arms.git@right" in out, "robots/grip.git@main" in out) == (
        0,
        True,
        True,
    )
    (tmp_path / "hub").rename(tmp_path / "gone")
    assert (
        thadam("definitions", bag, "--fetch")[0]
        == thadam("convert", bag, "-o", tmp_path / "out")[0]
        == 0
    )
    assert column(stored(tmp_path / "out", "arm"), "grip.gap") == [0.5] * 5
    assert speeds(db3(tmp_path / "later.db3", arms(start=T0 + 9)[1], distro="humble")) == [
        0,
        1,
        2,
        3,
        4,
    ]


@pytest.mark.parametrize("branch", WRONG)
def test_a_version_that_does_not_use_the_bytes_is_refused(branch, host, tmp_path, thadam):
    host("ros/rosdistro", "master", {"humble/distribution.yaml": INDEX.replace("BRANCH", branch)})
    bag = db3(tmp_path / "a.db3", arms()[1], distro="humble")
    for command in (("definitions", bag, "--fetch"), ("convert", bag, "-o", tmp_path / "out")):
        status, _, errors = thadam(*command)
        assert (status, f"@{branch}" in errors, "exactly the bytes" in errors) == (3, True, True)
    assert not list(tmp_path.glob("out/parquet/arm"))
    own = f"{tmp_path}/hub/robots/arms.git@right"
    assert thadam("definitions", bag, "--fetch", "--from", own)[0] == 0
    assert speeds(bag) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("form", ["ros1", "ros2"])
def test_a_hash_tells_apart_versions_with_the_same_bytes(form, host, tmp_path, thadam):
    store, messages = arms(Stores.ROS1_NOETIC if form == "ros1" else Stores.ROS2_HUMBLE)
    if form == "ros1":
        bag = write_ros1(tmp_path / "a.bag", messages, store=store, bare=[ARM])
    else:
        with closing(write_db3(bag := tmp_path / "a.db3", messages, "humble")) as db:
            db.execute(
                f"ALTER TABLE topics ADD type_description_hash DEFAULT '{store.hash_rihs01(ARM)}'"
            )
    index = INDEX.replace("BRANCH", "renamed")
    host("ros/rosdistro", "master", {f"{d}/distribution.yaml": index for d in ("humble", "noetic")})
    status, _, errors = thadam("definitions", bag, "--fetch")
    assert (status, "its hash differs" in errors) == (3, True)
    assert (
        thadam("definitions", bag, "--fetch", "--from", "https://github.com/robots/arms.git@right")[
            0
        ]
        == 0
    )
    assert speeds(bag) == [0, 1, 2, 3, 4]


def test_each_bag_keeps_its_own_version_and_a_third_must_choose(host, tmp_path, thadam):
    bags = [
        db3(tmp_path / f"{n}.db3", arms(start=T0 + 9 * n)[1], distro="humble") for n in range(3)
    ]
    for bag, branch in zip(bags, ("right", "renamed"), strict=False):
        thadam("definitions", bag, "--fetch", "--from", f"{tmp_path}/hub/robots/arms.git@{branch}")
    assert ["speed" in thadam_ros.read_bag(own)["/arm"].schema.names for own in bags[:2]] == [
        True,
        False,
    ]
    status, _, errors = thadam("definitions", bags[2])
    assert (status, "several versions" in errors) == (3, True)
    assert (thadam("definitions", bags[2], "--fetch")[0], speeds(bags[2])) == (0, [0, 1, 2, 3, 4])


def test_a_package_that_is_wrong_for_one_type_is_not_trusted_for_another(host, tmp_path, thadam):
    host(
        "robots/arms",
        "new",
        {"src/x/msg/Arm.msg": WRONG["longer"], "src/x/msg/Cell.msg": "float32 amps"},
    )
    host("robots/arms", "old", {"src/x/msg/Arm.msg": RIGHT, "src/x/msg/Cell.msg": "float32 volts"})
    cell = Message("/cell", "arm_msgs/msg/Cell", T0, b"\0\1\0\0" + bytes(4))
    bag = db3(tmp_path / "a.db3", [cell, *arms()[1]], distro="humble")
    new, old = (f"--from={tmp_path}/hub/robots/arms.git@{own}" for own in ("new", "old"))
    host("ros/rosdistro", "master", {"humble/distribution.yaml": INDEX.replace("BRANCH", "new")})
    status, out, errors = thadam("definitions", bag, "--fetch")
    assert (status, "yes" in out, f"{ARM} from there does not fit" in errors) == (3, False, True)
    assert thadam("definitions", bag, "--fetch", new, old)[0] == 0
    assert "volts" in thadam_ros.read_bag(bag)["/cell"].schema.names


@pytest.mark.parametrize("empty", [100, 2500])
def test_a_wrong_version_that_only_later_elements_show_gives_no_wrong_value(
    empty, host, tmp_path, thadam
):
    folder = host("robots/eyes", "main", {"p/msg/Seen.msg": "float32[] x"})
    head = b"\0\1\0\0"
    payloads = [head + bytes(4)] * empty + [head + struct.pack("<I4xd", 1, 0.1)] * 5
    bag = db3(
        tmp_path / "a.db3",
        [Message("/seen", "p/msg/Seen", T0 + n, own) for n, own in enumerate(payloads)],
    )
    thadam("definitions", bag, "--fetch", "--from", folder)
    status, _, errors = thadam("convert", bag, "-o", tmp_path / "out")
    if empty < 2000:
        assert (status, "exactly the bytes" in errors) == (3, True)
    else:
        assert column(stored(tmp_path / "out", "seen"), "x") == [[]] * empty
        host("robots/eyes", "main", {"p/msg/Seen.msg": "float64[] x"})
        assert (
            "need convert --overwrite" in thadam("definitions", bag, "--fetch", "--from", folder)[2]
        )


def test_of_a_package_with_releases_of_its_own_the_one_that_fits_is_found(host, tmp_path, thadam):
    for branch, size, cell in (
        ("release/1", 32, "volts"),
        ("release/2", 64, "amps"),
        ("main", 8, "amps"),
    ):
        files = {
            "Mode": f"uint{size} a\nuint{size} b",
            "Cell": f"float32 {cell}",
            "Same": "int32 n",
        }
        host("PX4/px4_msgs", branch, {f"msg/{name}.msg": text for name, text in files.items()})
    sizes = {"Cell": 4, "Same": 4, "Mode": 8}
    messages = [
        Message(f"/{k}", f"px4_msgs/msg/{k}", T0, b"\0\1\0\0" + bytes(n)) for k, n in sizes.items()
    ]
    bag = db3(tmp_path / "a.db3", messages, distro="humble")
    assert thadam("definitions", bag, "--fetch")[0] == 0
    assert "volts" in thadam_ros.read_bag(bag)["/Cell"].schema.names
    status, out, errors = thadam("definitions", db3(tmp_path / "b.db3", messages[:2]), "--fetch")
    assert (status, out.count("yes"), "several versions of px4_msgs/msg/Cell" in errors) == (
        3,
        1,
        True,
    )


def test_a_folder_of_the_wrong_version_is_refused_too(host, tmp_path, thadam):
    bag = db3(tmp_path / "a.db3", arms()[1])
    (tmp_path / "hub/robots/arms.git/src/x/msg/Arm.msg").write_text(WRONG["shorter"])
    status, _, errors = thadam(
        "convert", bag, "-o", tmp_path / "out", "--msg-dir", tmp_path / "hub"
    )
    assert (status, "exactly the bytes" in errors) == (3, True)


def test_a_standard_type_that_has_grown_loses_no_field(tmp_path, no_workspace):
    ranges = [message("/r", "sensor_msgs/msg/Range", T0, variance=0.5)]
    for distro in (None, "humble"):
        bag = db3(tmp_path / f"{distro}.db3", ranges, distro=distro)
        assert thadam_ros.read_bag(bag)["/r"]["variance"].to_pylist() == [0.5]


def test_nothing_but_definitions_is_taken_and_nothing_is_run(host, tmp_path, thadam):
    files = {
        "setup.py": "",
        ".gitattributes": "* filter=x",
        "p/msg/A.msg": "int8 a",
        "p/msg/a b.msg": "",
    }
    folder = host("robots/odd", "main", files)
    os.symlink("/etc/hostname", folder / "p/msg/Link.msg")
    host("robots/odd", "main", {})
    bag = db3(tmp_path / "a.db3", [pose(T0)], distro="../../elsewhere")
    assert thadam("definitions", bag, "--fetch", "--from", folder)[0] == 0
    kept = [
        own for own in (tmp_path / "cache").rglob("*") if own.is_file() and own.suffix != ".chosen"
    ]
    assert sorted(own.name for own in kept) == ["A.msg", "source"]
    assert all(own.is_relative_to(tmp_path / "cache/thadam_ros/definitions/other") for own in kept)
    for address in (
        f"ext::touch {tmp_path}/ran",
        f"--upload-pack=touch {tmp_path}/ran",
        f"{folder}@none",
    ):
        status, _, errors = thadam("definitions", bag, "--fetch", f"--from={address}")
        assert (status, "cannot be fetched" in errors, (tmp_path / "ran").exists()) == (
            3,
            True,
            False,
        )


@pytest.mark.parametrize(
    ("text", "url", "shown"),
    [
        ("git@host:a/b.git", "git@host:a/b.git", "git@host:a/b.git"),
        ("git@host:a/b.git@v1", "git@host:a/b.git", "git@host:a/b.git@v1"),
        ("https://me:key@host/b", "https://me:key@host/b", "https://host/b"),
        (
            "https://me:key@host/b@release/1.5",
            "https://me:key@host/b",
            "https://host/b@release/1.5",
        ),
    ],
)
def test_an_address_with_a_user_or_a_ref(text, url, shown):
    assert (Repository.parse(text).url, str(Repository.parse(text))) == (url, shown)
