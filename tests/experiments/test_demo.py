def test_demo_can_run_again_and_leaves_promotion_open(demo_workspace, tickets, tiny_profile):
    def read_state():
        return (
            demo_workspace.list_runs(),
            demo_workspace.log_stats(),
            demo_workspace.list_policies(),
        )

    before = read_state()
    demo_workspace.demo(dataset=str(tickets), n=300, profile=tiny_profile)
    assert read_state() == before
    assert demo_workspace.select("demo-auto-s1", promote=True, force=True).promoted
