//! Xid errors, written to the virtual machine's own kernel log.

use std::fs;
use std::time::Duration;

use ecsd_lab::sim::METRICS;
use ecsd_lab::wait;

use crate::conditions::{Effect, assert_shows};
use crate::features::gpu::monitoring::{await_gpu_status, figures, series, with_full_driver};
use crate::features::gpu::{GPUS, gpu_task};
use crate::host_options::self_healing::QUICKLY;

fn log_xid(code: u32) {
    fs::write("/dev/kmsg", format!("NVRM: Xid (PCI:0000:00:1b): {code}, pid=7, name=model\n"))
        .unwrap();
}

#[test]
fn an_application_error_is_counted_and_a_fatal_one_impairs_the_instance_for_good() {
    let host = with_full_driver().setting("ECSD_SELF_HEALING=drain").setting(QUICKLY).start();
    let (task, minute) = (gpu_task(GPUS[1]), Duration::from_secs(60));
    host.ecs.run(&task);
    host.expose_kernel_log();
    [13, 31, 63].into_iter().for_each(log_xid);
    let reported = || -> u64 {
        let cycles = host.ecs.cycles(METRICS);
        let payloads =
            cycles.iter().filter_map(|it| it.container(&task, "app")?.get("generalMetricsPayload"));
        payloads.filter_map(|it| figures(&it[0])["GPURestartAppXidCount"][0].as_u64()).sum()
    };
    assert_eq!(
        wait::slow_value(2 * minute, "the errors to be reported", || Some(reported())
            .filter(|&it| it > 0)),
        2
    );
    await_gpu_status(&host, minute, "OK");

    assert!(!host.ecs.is_draining());
    log_xid(79);
    assert_shows(&host, "gpu-failed", Effect::Unhealthy, "failed with Xid 79");
    assert_eq!(await_gpu_status(&host, Duration::ZERO, "IMPAIRED")["statusReason"], "XID_79");
    wait::until("self-healing to drain the instance", || host.ecs.is_draining());
    host.kill_agent();
    host.await_status(&["failed with Xid 79"]);
    let total =
        wait::value("a reading", || series(&host, "ecsd_gpu_application_errors_total", GPUS[1]));
    assert_eq!(
        [Some(total), series(&host, "ecsd_gpu_application_errors_total", GPUS[0])],
        [Some(2.0), Some(0.0)]
    );
}
