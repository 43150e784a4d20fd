from gridgate import Task
from gridgate.model.states import SubjobState
from gridgate.store.job_reads import read_spec
from gridgate.store.result_pages import read_result_pages
from gridgate.store.schema.binary import RESULTS_PER_PAGE


def test_search_by_state_finds_all_subjobs_and_skips_pages_that_are_all_normal(make_simulator):
    simulator, failing_ordinals = make_simulator(), {5, 17_000}
    node, job_id = simulator.add_node(2), simulator.submit_job(Task("{}", sweep=range(40_000)))
    simulator.run_until_stable()
    while (assignment := min(node.assignments.values(), key=lambda each: each.first_ordinal)).first_ordinal < 30_000:
        ordinals = range(assignment.first_ordinal, assignment.first_ordinal + assignment.count)
        node.finish_assignment(assignment.serial, ["ERROR" if n in failing_ordinals else "NORMAL" for n in ordinals])

    for state, count in simulator.service.show(job_id).subjobs.items():
        assert len(simulator.service.subjobs(job_id, state, limit=10**6)) == count
    assert {subjob.index for subjob in simulator.service.subjobs(job_id, SubjobState.ERROR)} == failing_ordinals
    pages = read_result_pages(simulator.store, job_id, read_spec(simulator.store, job_id), skip_normal=True)
    assert [page.first_ordinal // RESULTS_PER_PAGE for page in pages] == [0, 4, 7, 8, 9]
