import gc
import os
import uuid

import boto3
import pytest

import defectray
from defectray import storage
from defectray.data import demo_data
from defectray.distributed.session import ray_session
from support import TRAINING

gc.set_threshold(50_000)  # as in `cli.main`
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.setdefault("AWS_DEFAULT_REGION", "us-east-1")
os.environ.pop("RAY_ADDRESS", None)
os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = "0.3"  # a short run would spend seconds waiting to be polled


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(scope="session")
def bucket():
    """A new bucket at AWS_ENDPOINT_URL, or else in moto's server."""
    server = None
    if "AWS_ENDPOINT_URL" not in os.environ:
        from moto.server import ThreadedMotoServer

        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        os.environ["AWS_ACCESS_KEY_ID"] = os.environ["AWS_SECRET_ACCESS_KEY"] = "testing"
        os.environ["DEFECTRAY_TEST_ANY_KEYS_WORK"] = "1"
    name = f"defectray-test-{uuid.uuid4().hex[:8]}"
    client = boto3.client("s3")
    client.create_bucket(Bucket=name)
    yield f"s3://{name}"
    if server:
        server.stop()
    else:
        storage.remove_directory(f"s3://{name}")
        client.delete_bucket(Bucket=name)


@pytest.fixture(params=["disk", "s3"])
def directory(request, tmp_path):
    return str(tmp_path) if request.param == "disk" else f"{request.getfixturevalue('bucket')}/{uuid.uuid4().hex}"


@pytest.fixture(scope="session")
def ray_cluster(bucket):
    """Depends on `bucket`, so that workers inherit the endpoint."""
    with ray_session():
        yield


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return demo_data.write_labeled_dataset(str(tmp_path_factory.mktemp("data")), good_parts=30, parts_per_defect=8)


@pytest.fixture(scope="session")
def trained_model(ray_cluster, data, tmp_path_factory):
    return defectray.train(data, tmp_path_factory.mktemp("model"), **TRAINING)


@pytest.fixture(scope="session")
def archive(tmp_path_factory):
    location = str(tmp_path_factory.mktemp("archive"))
    demo_data.write_archive(location, images=60)
    return location
