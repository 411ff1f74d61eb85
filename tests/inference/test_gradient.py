import scipy.linalg  # noqa: F401 (it loads a BLAS library of its own)
from threadpoolctl import threadpool_info, threadpool_limits

from bayeshmm.inference.gradient import limit_blas_threads


def get_blas_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_blas_thread_limit_is_removed_when_the_last_caller_exits():
    with threadpool_limits(2, "blas"):
        first, second = limit_blas_threads(), limit_blas_threads()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert get_blas_thread_counts() == {1}
        second.__exit__(None, None, None)
        assert get_blas_thread_counts() == {2}
