//! Amazon Linux 2 has systemd 219, which ignores what it does not know. The test host is newer, so
//! the units and the D-Bus calls are held to lists of what its source (v219-78) accepts.

#![expect(clippy::disallowed_methods, reason = "a test")]

use std::fs;
use std::path::Path;

const DIRECTIVES: [(&str, &str); 5] = [
    // 219 has no start limit on sockets and ignores that line, which does no harm.
    (
        "Unit",
        "DefaultDependencies Description Documentation Requires Wants After Before Conflicts PartOf \
         ConditionPathExists StopWhenUnneeded StartLimitInterval",
    ),
    (
        "Service",
        "Type RemainAfterExit ExecStart ExecStop WatchdogSec TimeoutStartSec TimeoutStopSec Restart RestartSec \
         RestartPreventExitStatus PermissionsStartOnly Sockets StartLimitInterval LimitCORE LimitNOFILE OOMScoreAdjust \
         Environment CapabilityBoundingSet PrivateDevices ProtectHome ProtectSystem RestrictAddressFamilies \
         SystemCallArchitectures SystemCallFilter SystemCallErrorNumber",
    ),
    (
        "Socket",
        "ListenStream BindIPv6Only Backlog ExecStopPre \
         CapabilityBoundingSet RestrictAddressFamilies SystemCallArchitectures",
    ),
    ("Install", "WantedBy"),
    // It ignores any section whose name starts so.
    ("X-Upstream", "After"),
];
/// The methods and properties of the interfaces Manager, Unit and Service, as far as they could be of use.
const BUS_MEMBERS: &str = "GetUnit GetUnitByPID LoadUnit StartUnit StopUnit ReloadUnit RestartUnit TryRestartUnit KillUnit \
    ResetFailedUnit SetUnitProperties StartTransientUnit GetJob CancelJob ListUnits ListJobs Subscribe Reload Environment \
    Id Names Requires Wants Before After LoadState ActiveState SubState FragmentPath DropInPaths UnitFileState NeedDaemonReload \
    Type Restart TimeoutStartUSec TimeoutStopUSec MainPID StatusText Result ExecStart ExecStartPre EnvironmentFiles";

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap()
}

#[test]
fn the_units_use_only_what_219_understands() {
    let units: Vec<_> =
        fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("units")).unwrap().collect();
    assert!(units.len() >= 4);
    let written_at_run_time = "src/platform/systemd/service.template".into();
    for path in units.into_iter().map(|unit| unit.unwrap().path()).chain([written_at_run_time]) {
        let (text, mut section) = (read(&path).replace("{program}", "/usr/bin/ecsd"), "");
        for line in text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
            let Some((directive, value)) = line.split_once('=') else {
                section = line.trim_matches(['[', ']']);
                continue;
            };
            let known = DIRECTIVES.iter().any(|(name, known)| {
                *name == section && known.split(' ').any(|known| known == directive)
            });
            let misplaced_limit = directive == "StartLimitInterval"
                && section == "Unit"
                && text.contains("[Service]");
            let bad_command =
                directive.starts_with("Exec") && !value.trim_start_matches('-').starts_with('/');
            // 219 knows no groups of system calls, and no `ProtectSystem=strict`.
            let bad_value = ["infinity", "strict"].contains(&value) || value.contains('@');
            assert!(
                known && !misplaced_limit && !bad_command && !bad_value,
                "{}: {line}",
                path.display()
            );
        }
    }
}

#[test]
fn no_unit_is_ordered_after_cloud_init_and_the_agent_not_after_docker() {
    let orderings = |unit: &str| {
        read(format!("units/{unit}"))
            .lines()
            .take_while(|line| *line != "[X-Upstream]")
            .filter(|line| line.starts_with("After="))
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(orderings("ecs.service"), "After=ecs.socket After=ecs-boot-gate.service");
    for unit in
        ["ecs.socket", "ecs-boot-gate.service", "ecs-registered.service", "ecs-shutdown.service"]
    {
        assert!(!orderings(unit).contains("cloud"), "{unit}");
    }
}

#[test]
fn every_bus_call_exists_on_219() {
    let proxies = read("src/platform/systemd/proxies.rs");
    let members: Vec<_> =
        proxies.split("fn ").skip(1).filter_map(|it| it.split('(').next()).collect();
    assert!(members.contains(&"list_jobs"), "{members:?}");
    for member in members {
        let is_it = |known: &str| known.eq_ignore_ascii_case(&member.replace('_', ""));
        assert!(BUS_MEMBERS.split_whitespace().any(is_it), "{member}");
    }
}

/// With `Wants=`, 219 would take the socket for unneeded in the middle of a restart. 252 does not.
#[test]
fn only_the_agent_requires_its_socket() {
    assert!(read("units/ecs.service").lines().any(|line| line == "Requires=ecs.socket"));
    assert!(!read("units/ecs.socket").lines().any(|line| line == "[Install]"));
}
