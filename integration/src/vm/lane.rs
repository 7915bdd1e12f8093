//! Which host tests run in the virtual machine.

use super::Architecture;

/// The tests that run in both lanes, as what they check depends on the cgroup version and driver.
const CORE: &[&str] = &[
    "cleanup::a_stopped_task_loses_its_containers_volumes_and_cgroup_and_others_keep_theirs",
    "commands::explain::an_oom_kill_is_told_with_the_limit_that_was_hit",
    "containers::a_tasks_containers_share_a_cgroup_with_the_tasks_limits",
    "credentials::each_task_gets_its_own_credentials_for_as_long_as_it_runs",
    "host_options::reserved::the_parent_slice_is_capped_too",
    "lifecycle::a_container_that_fails_or_is_killed_says_why",
    "lifecycle::only_the_exit_of_an_essential_container_ends_a_task",
    "metadata::v3_and_v4_describe_the_container_and_its_task",
    "recovery::running_tasks_are_adopted_after_a_restart_and_after_kill_9",
    "systemd_driver::a_task_gets_a_slice_with_its_limits_until_it_is_cleaned_up",
    "telemetry::agreement::under_a_known_load_the_figures_agree_with_dockers",
    "telemetry::task_series::a_tasks_series_agree_with_its_cgroup_and_leave_with_it",
];

/// The tests that run on arm64: they cover our pause program, system calls whose flags or structures differ
/// by processor, and the native libraries.
const ARM64: &[&str] = &[
    "awsvpc::endpoints::credentials_and_metadata_come_over_the_bridge_and_describe_the_eni",
    "awsvpc::teardown::a_task_keeps_its_network_until_its_last_container_has_ended",
    "connect::traffic::in_awsvpc_mode_one_task_reaches_another_by_name",
    "instance_keys::an_external_host_needs_no_imds_and_follows_its_rotating_credentials_file",
    "lifecycle::a_container_that_fails_or_is_killed_says_why",
    "recovery::running_tasks_are_adopted_after_a_restart_and_after_kill_9",
    "takeover::bridge::the_instance_and_its_tasks_carry_on_from_upstreams_state",
    "vm_only::platform::the_pause_program_reaps_orphans_and_exits_cleanly",
];

/// Matches exactly what `--skip vm_only::` removes from the other lane, so that every test runs in some
/// lane.
pub(super) fn is_vm_only(test: &str) -> bool {
    test.contains("vm_only::")
}

pub(super) fn cuts_power(test: &str) -> bool {
    test.starts_with("vm_only::power_cut::")
}

/// The lane's tests among `wanted`. `all` is every test that there is.
pub fn select(
    architecture: Architecture,
    all: &[String],
    mut wanted: Vec<String>,
) -> Result<Vec<String>, String> {
    if let Some(stale) = CORE.iter().chain(ARM64).find(|name| !all.iter().any(|test| test == *name))
    {
        return Err(format!("{} lists {stale}, but there is no such test", file!()));
    }
    wanted.retain(|test| match architecture {
        Architecture::X86_64 => is_vm_only(test) || CORE.contains(&test.as_str()),
        Architecture::Aarch64 => ARM64.contains(&test.as_str()),
    });
    Ok(wanted)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(names: &[&str]) -> Vec<String> {
        names.iter().map(ToString::to_string).collect()
    }

    #[test]
    fn the_lane_is_the_listed_and_the_vm_only_tests_that_the_filter_leaves() {
        let all =
            names(&[CORE, ARM64, &["acs::other", "vm_only::a::one", "vm_only::b::two"]].concat());
        let wanted = names(&["acs::other", CORE[1], "vm_only::a::one"]);
        let selected = select(Architecture::X86_64, &all, wanted);
        assert_eq!(selected, Ok(names(&[CORE[1], "vm_only::a::one"])));
        let wanted = names(&[ARM64[0], CORE[1], "vm_only::a::one"]);
        assert_eq!(select(Architecture::Aarch64, &all, wanted), Ok(names(&[ARM64[0]])));
    }

    #[test]
    fn a_listed_name_without_a_test_is_an_error_whatever_the_filter() {
        let mut all = names(&[CORE, ARM64].concat());
        all[0] += "_renamed";
        assert!(select(Architecture::X86_64, &all, Vec::new()).unwrap_err().contains(CORE[0]));
    }
}
