from functools import cache

import pytest


@pytest.fixture(scope="session")
def oracle_of(tmp_path_factory):
    from tests.vision.oracles import FAMILIES

    @cache
    def build(family):
        kind, options = FAMILIES[family]
        return kind(tmp_path_factory.mktemp("vision"), **options)

    return build
