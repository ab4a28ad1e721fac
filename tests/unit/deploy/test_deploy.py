"""Static checks of the deployment files, which need no cloud account."""

import json
import re
import shlex
import tomllib
from fnmatch import fnmatchcase
from importlib.metadata import distribution

import jsonschema
import pytest
import typer.main
import yaml
from packaging.requirements import Requirement

from defectray.cli import app
from defectray.commands.inspection import read_inspection
from support import ROOT

CLUSTER = yaml.safe_load((ROOT / "cluster.yaml").read_text())
WORKER_NODE_TYPES = [
    node_type for name, node_type in CLUSTER["available_node_types"].items() if name != CLUSTER["head_node_type"]
]
RAY_JOB = yaml.safe_load((ROOT / "deploy/rayjob.yaml").read_text())
CRON_JOB = next(yaml.safe_load_all((ROOT / "deploy/nightly.yaml").read_text()))
CRONTAB = (ROOT / "deploy/crontab").read_text()
DOCKERFILE = (ROOT / "Dockerfile").read_text()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PINNED_VERSIONS = dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / "deploy/constraints.txt").read_text(), re.MULTILINE))


def read_policy_statements(policy_name):
    policy = json.loads((ROOT / f"deploy/iam-{policy_name}.json").read_text())
    return {statement["Sid"]: statement for statement in policy["Statement"]}


def test_cluster_config_matches_ray_schema():
    schema_path = distribution("ray").locate_file("ray/autoscaler/ray-schema.json")
    jsonschema.validate(CLUSTER, json.loads(schema_path.read_text()))
    assert all((ROOT / source).exists() for source in CLUSTER["file_mounts"].values())


def test_cluster_config_overrides_insecure_defaults():
    assert "--dashboard-host=127.0.0.1" in CLUSTER["head_start_ray_commands"][-1]
    for node_type in CLUSTER["available_node_types"].values():
        assert node_type["node_config"].keys() >= {"IamInstanceProfile", "SecurityGroupIds"}


def test_workers_are_spot_instances_that_scale_to_zero():
    assert WORKER_NODE_TYPES
    for node_type in WORKER_NODE_TYPES:
        assert node_type["min_workers"] == 0
        assert node_type["node_config"]["InstanceMarketOptions"] == {"MarketType": "spot"}


def test_head_policy_launches_only_cluster_workers():
    condition = read_policy_statements("head")["LaunchClusterNodes"]["Condition"]["StringEquals"]
    instance_types = [node_type["node_config"]["InstanceType"] for node_type in WORKER_NODE_TYPES]
    assert condition["ec2:InstanceType"] == instance_types
    assert condition["aws:RequestTag/ray-cluster-name"] == CLUSTER["cluster_name"]


@pytest.mark.parametrize("policy_name", ["head", "storage"])
def test_policy_has_no_wildcard_action_and_cannot_modify_the_archive(policy_name):
    for statement in read_policy_statements(policy_name).values():
        assert "*" not in str(statement["Action"])
        if "/archive/" in str(statement["Resource"]):
            assert statement["Action"] == "s3:GetObject"


def is_allowed(action, key):
    """Evaluate the storage policy for an object's key, or for the prefix of a listing."""
    for statement in read_policy_statements("storage").values():
        if action not in statement["Action"]:
            continue
        if action == "s3:ListBucket":
            patterns = statement["Condition"]["StringLike"]["s3:prefix"]
        else:
            patterns = [resource.removeprefix("arn:aws:s3:::REPLACE-bucket/") for resource in statement["Resource"]]
        if any(fnmatchcase(key, pattern) for pattern in patterns):
            return True
    return False


def test_storage_policy_covers_every_documented_location():
    paths = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("deploy/*")]
    text = "\n".join(path.read_text(encoding="utf-8") for path in paths if path.is_file())
    locations = re.findall(r"(--out )?s3://(?:plant|REPLACE-bucket)/([\w-]+)(?![\w.-])", text)
    assert ("", "audit") in locations
    for output_option, directory in locations:
        assert is_allowed("s3:ListBucket", f"{directory}/"), directory
        assert is_allowed("s3:GetObject", f"{directory}/file"), directory
        if output_option:
            assert is_allowed("s3:PutObject", f"{directory}/file"), directory
            assert is_allowed("s3:DeleteObject", f"{directory}/file"), directory
    assert not is_allowed("s3:ListBucket", "")


def test_storage_policy_allows_the_bucket_key_only_through_s3():
    statement = read_policy_statements("storage")["UseBucketKey"]
    assert statement["Action"] == ["kms:Decrypt", "kms:GenerateDataKey"]
    assert (
        statement["Condition"]["StringEquals"]["kms:ViaService"] == f"s3.{CLUSTER['provider']['region']}.amazonaws.com"
    )


def test_every_dependency_is_pinned_to_a_supported_version():
    for requirement in map(Requirement, PROJECT["dependencies"]):
        assert PINNED_VERSIONS[requirement.name] in requirement.specifier
    assert RAY_JOB["spec"]["rayClusterSpec"]["rayVersion"] == PINNED_VERSIONS["ray"]


def test_package_image_and_cluster_use_the_same_python_version():
    version = (ROOT / ".python-version").read_text().strip()
    assert PROJECT["requires-python"] == f">={version}"
    assert f"FROM python:{version}-" in DOCKERFILE
    # Workers start months after the head, and Ray requires the same patch number.
    (cluster_version,) = set(re.findall(r"[Pp]ython (\d[\d.]+)", " ".join(CLUSTER["setup_commands"])))
    assert re.fullmatch(rf"{re.escape(version)}\.\d+", cluster_version)


def test_setup_waits_for_the_apt_locks():
    update_command, install_command = (command for command in CLUSTER["setup_commands"] if "apt-get" in command)
    assert "until sudo apt-get update" in update_command
    assert "DPkg::Lock::Timeout" in install_command


def test_dockerfile_copies_exactly_the_build_context():
    context_paths = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    copied_paths = " ".join(re.findall(r"^COPY (.+) \S+$", DOCKERFILE, re.MULTILINE)).split()
    assert copied_paths
    assert sorted(copied_paths) == sorted(context_paths)
    assert all((ROOT / path).exists() for path in copied_paths)


@pytest.mark.parametrize("entrypoint", [RAY_JOB["spec"]["entrypoint"], CRONTAB], ids=["rayjob", "crontab"])
def test_scheduled_command_parses(entrypoint):
    arguments = shlex.split(re.search(r"jobs/run\.py ([^>]*)", entrypoint)[1])
    context = typer.main.get_group(app).commands["run"].make_context("run", arguments)
    assert context.params["inspection"].endswith("/inspection.yaml")


def test_inspection_file_is_valid_and_its_outputs_are_writable():
    inspection = read_inspection(ROOT / "deploy/inspection.yaml")
    for directory in (inspection.results_directory, inspection.report_directory):
        assert is_allowed("s3:PutObject", f"{directory.removeprefix('s3://REPLACE-bucket/')}/file")


def test_a_failed_run_is_not_retried_into_a_success():
    job = CRON_JOB["spec"]["jobTemplate"]["spec"]
    assert job["backoffLimit"] == 0
    assert job["template"]["spec"]["restartPolicy"] == "Never"
    assert RAY_JOB["spec"]["backoffLimit"] == 0


def test_scheduled_runs_cannot_overlap():
    assert CRON_JOB["spec"]["concurrencyPolicy"] == "Forbid"
    assert "flock -n" in CRONTAB
