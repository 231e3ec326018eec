import pytest

from decisiontool_runtime.engine.caching import load_or_compute
from decisiontool_store.feature_cache import DiskFeatureCache


def test_an_interrupted_computation_keeps_its_results_and_resumes_with_the_rest(tmp_path):
    cache, keys, requests = DiskFeatureCache(tmp_path, "model"), ["a", "b", "c"], []

    def compute(missing):
        requests.append(missing)
        for index in missing:
            yield index, keys[index].encode()
            if len(requests) == 1:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(load_or_compute(cache, keys, compute))
    for _ in range(2):
        assert dict(load_or_compute(cache, keys, compute)) == {0: b"a", 1: b"b", 2: b"c"}
    assert requests == [[0, 1, 2], [1, 2]]
