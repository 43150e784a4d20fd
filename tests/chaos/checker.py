"""Checks the commands' marks and the reported results against the guarantees in docs/recovery.md."""

from collections import Counter, defaultdict

from gridgate import Job, Task
from gridgate.errors import NotFound
from tests.chaos.workload import LICENSE_TOKEN_COUNT, get_expected_exit_code


class InvariantChecker:
    """`check_all` fills `violations` with messages, and `metrics` with counts, including those of violations."""

    def __init__(self, cluster, workload, reaper_kills):
        self._cluster = cluster
        self._workload = workload
        self._reaper_kills = reaper_kills
        self._marks = defaultdict(list)
        for line in workload.marks_path.read_text().splitlines():
            # The timestamp is missing if `date` was killed. It is then recorded as 0.
            event, key, task, index, *timestamp = line.split()
            self._marks[key, int(task), int(index)].append((event, float(*timestamp)))
        self.metrics = Counter()
        self.violations = []

    def check_all(self):
        for submission in (*self._workload.api_submissions, *self._workload.cli_submissions):
            self._check_submission(submission)
        for submission in self._workload.poison_submissions:
            self._check_poison_job(submission)
        self._check_license_limit()
        self._check_resources_released()

    def _add_violation(self, kind, detail):
        self.metrics[kind] += 1
        self.violations.append(f"{kind}: {detail}")

    def _check_submission(self, submission):
        try:
            job = self._cluster.client.get(key=submission.key)
        except NotFound:
            if submission.job_id is not None or any(key == submission.key for key, _, _ in self._marks):
                self._add_violation("lost job", submission.key)
            return
        if submission.job_id not in (None, job.id):
            self._add_violation("lost job", f"key {submission.key} had id {submission.job_id}, and now has {job.id}")
        self._check_job(submission, job)

    def _check_job(self, submission, job):
        view, subjobs = job.show(), job.subjobs()
        self.metrics["jobs"] += 1
        if not view.state.ended:
            self._add_violation("lost job", f"{view} never ended: {job.why()}")
            return
        start_time, end_time = submission.submit_time - 1, view.ended.timestamp() + 1
        nodes_with_reaper_kills = {node for timestamp, node in self._reaper_kills if start_time < timestamp < end_time}
        has_unknown_subjob = any(subjob.state == "UNKNOWN" for subjob in subjobs)
        for subjob in subjobs:
            self.metrics["subjobs"] += 1
            events = Counter(event for event, _ in self._marks[submission.key, subjob.task, subjob.index])
            detail = f"job {job.id}: {subjob}, marks {dict(events)}"
            if events["overlap"]:
                self._add_violation("overlap", detail)
            may_restart = submission.job.tasks[subjob.task - 1].rerunnable and nodes_with_reaper_kills
            if events["start"] > 1 and not may_restart:
                self._add_violation("duplicate run", detail)
            has_expected_result = subjob.state == "NORMAL" and subjob.exit_code == get_expected_exit_code(subjob.index)
            if subjob.state == "UNKNOWN" and subjob.cleared and subjob.node in nodes_with_reaper_kills:
                self.metrics["UNKNOWN after a kill of both shim and reaper"] += 1
            elif subjob.state == "NOEXEC" and has_unknown_subjob and not events:
                self.metrics["NOEXEC after an UNKNOWN dependency"] += 1
            elif not (has_expected_result and events["end"]):
                self._add_violation("wrong result", detail)

    def _check_poison_job(self, submission):
        """It must never have started. Canceling it frees whatever it has reserved."""
        (outcome,) = self._cluster.service.cancel_many([submission.job_id])
        self.metrics["jobs that crash a filter"] += 1
        if self._marks.get((submission.key, 1, 0)):
            self._add_violation("start without a verdict", outcome)

    def _check_license_limit(self):
        licensed_keys = {submission.key for submission in self._workload.api_submissions if submission.job.licenses}
        timestamps_by_key = defaultdict(list)
        for (key, _, _), marks in self._marks.items():
            if key in licensed_keys:
                timestamps_by_key[key] += [timestamp for _, timestamp in marks if timestamp]
        intervals = [(min(timestamps), max(timestamps)) for timestamps in timestamps_by_key.values() if timestamps]
        concurrent_counts = (sum(start <= instant <= end for start, end in intervals) for instant, _ in intervals)
        if max(concurrent_counts, default=0) > LICENSE_TOKEN_COUNT:
            self._add_violation("license limit exceeded", intervals)

    def _check_resources_released(self):
        """Run a job that can start only if no core, license token or reservation has leaked."""
        core_count = sum(node.cores for node in self._cluster.service.nodes())
        task = Task("true", sweep=range(core_count))
        job = self._cluster.client.submit(
            Job(tasks=[task], min_units=core_count, priority=0, licenses={"solver": LICENSE_TOKEN_COUNT})
        )
        try:
            job.wait(30)
        except TimeoutError:
            self._add_violation("resource leak", f"{job.why()} {self._cluster.service.nodes()}")
