"""Made-up weeks of about 2,000 large jobs, each up to a whole machine. A seed gives one week of a shape."""

import math
from collections.abc import Callable, Iterator
from random import Random
from typing import NamedTuple

from scaling_rules import Claim

DAY = 86400
WEEK = 7 * DAY
JOBS = 2000
TTLS = (900, 3600, 14400, DAY)
SIZES = ((4000, 16384), (8000, 16384), (8000, 32768), (12000, 49152), (16000, 32768), (32000, 65536))


class User(NamedTuple):
    size: tuple[int, int]
    median_lifetime: float
    median_gap: float


def job(at: float, lifetime: float, size: tuple[int, int], longest: int = DAY) -> Claim:
    """Its ttl is the next above its lifetime. One that runs for days is renewed."""
    seconds = max(20, min(longest, int(lifetime)))
    return Claim(int(at), seconds, next((ttl for ttl in TTLS if ttl >= seconds), DAY), *size)


def moments(chance: Random, swing: float, weekend: float = 1) -> Iterator[float]:
    """Times of the week. Their rate swings by this share each day, and is times `weekend` on two days."""
    first_day_off = chance.randrange(7) if weekend < 1 else 0
    while True:
        at = chance.uniform(0, WEEK)
        scale = weekend if (at // DAY - first_day_off) % 7 < 2 else 1
        if chance.uniform(0, 1 + swing) <= scale * (1 + swing * math.sin(2 * math.pi * at / DAY)):
            yield at


def batches(chance: Random, batch_size: Callable[[], int], gap: int) -> Iterator[list[Claim]]:
    """The jobs of a batch have one size, and are about `gap` seconds apart."""
    for at in moments(chance, 0.8):
        size, batch = chance.choice(SIZES), []
        for _ in range(batch_size()):
            batch.append(job(at, chance.lognormvariate(math.log(900), 1.5), size))
            at += chance.expovariate(1 / gap)
        yield batch


def singles(chance: Random) -> Iterator[list[Claim]]:
    return batches(chance, lambda: 1, 1)


def some_batches(chance: Random) -> Iterator[list[Claim]]:
    return batches(chance, lambda: chance.randint(2, 6) if chance.random() < 0.15 else 1, 15)


def sessions(chance: Random) -> Iterator[list[Claim]]:
    return batches(chance, lambda: 1 + int(chance.expovariate(0.35)), 200)


def shared_cluster(chance: Random) -> Iterator[list[Claim]]:
    """A few of forty users submit most jobs. Each has a size, a pace and a run time, which may be days."""

    def new_user() -> User:
        cpus = chance.choice((2, 3, 4, 6, 8, 8, 12, 12, 16, 20, 32))
        size = (cpus * 1000, min(65536, cpus * chance.choice((1024, 2048, 4096))))
        return User(size, chance.lognormvariate(math.log(600), 0.8), chance.lognormvariate(math.log(90), 0.8))

    users = [new_user() for _ in range(40)]
    for at in moments(chance, 0.6, weekend=0.5):
        (user,) = chance.choices(users, [1 / (rank + 3) for rank in range(len(users))])
        batch = []
        for _ in range(min(30, int(chance.paretovariate(1.3)))):
            batch.append(job(at, chance.lognormvariate(math.log(user.median_lifetime), 1.9), user.size, WEEK))
            at += chance.lognormvariate(math.log(user.median_gap), 1.2)
        yield batch


def experiments(chance: Random) -> Iterator[list[Claim]]:
    """A user submits a job, now and then a few at once, and often tries again once it has ended."""
    for at in moments(chance, 0.5, weekend=0.6):
        size, batch = chance.choice(SIZES), []
        median_lifetime = chance.lognormvariate(math.log(400), 1.2)
        for _ in range(1 + int(chance.expovariate(0.7))):
            lifetime = chance.lognormvariate(math.log(median_lifetime), 1.5)
            for _ in range(min(12, int(chance.paretovariate(2)))):
                batch.append(job(at, lifetime * chance.uniform(0.8, 1.2), size, WEEK))
                at += chance.expovariate(1 / 25)
            at += min(lifetime, 1800) + chance.expovariate(1 / 300)
        yield batch


def pipelines(chance: Random) -> Iterator[list[Claim]]:
    """A push starts up to four builds at once, and most are followed by a test. Nights are nearly idle."""
    for at in moments(chance, 0.9, weekend=0.3):
        batch = []
        for _ in range(chance.choice((1, 1, 1, 2, 2, 3, 4))):
            build = job(
                at + chance.uniform(0, 5), chance.lognormvariate(math.log(600), 1), chance.choice(SIZES)
            )
            batch.append(build)
            if chance.random() < 0.6:
                lifetime = chance.lognormvariate(math.log(1200), 1.4)
                batch.append(job(build.at + build.lifetime + 5, lifetime, chance.choice(SIZES)))
        yield batch


SHAPES = {
    "One at a time": singles,
    "Some in batches of 2 to 6": some_batches,
    "In sessions, minutes apart": sessions,
    "A shared cluster": shared_cluster,
    "CI pipelines": pipelines,
    "Experiments": experiments,
}


def week(shape: str, seed: int) -> list[Claim]:
    claims: list[Claim] = []
    coming = SHAPES[shape](Random(seed))
    while len(claims) < JOBS:
        claims += next(coming)
    return sorted(claim for claim in claims if claim.at < WEEK + DAY // 12)
