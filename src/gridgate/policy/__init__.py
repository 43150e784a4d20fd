"""Site policy: the filter API, the evaluation of filter chains, and the processes that run filters."""
