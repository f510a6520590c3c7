"""A job whose data is a folder of 10,000 links, each to a file in a folder of its own, against one of 1,000."""

from benchmarks.measure import cluster, report_ratio
from tests.cluster import containers
from tests.cluster.test_data import in_apptainer, linked_shards
from tests.cluster.user import User


def seconds(user, site, count):
    """Of the phase that converts the data."""
    linked_shards(user, count)
    job = user.submit("job", "--set", "prepare.where=inline", site=site)
    assert f"rows: {count}" in user.finish(job)
    starts = {event["phase"]: event["time"] for event in user.events(job) if event["event"] == "phase"}
    return starts["ray"] - starts["data"]


def main():
    with cluster() as bed:
        published = containers.publish(bed)
        image = next(published)
        for runtime, site in ("none", "bed"), ("apptainer", "box"):
            times = []
            for count in 10_000, 1000:
                user = User(bed).without_ray() if runtime == "none" else User(bed)
                in_apptainer(user, image)
                times.append([seconds(user, site, count)])
            report_ratio(f"10,000 linked shards, to 1,000: {runtime}", *times, 12)
        next(published, None)
