//! An HTTP proxy between the agent and AWS.

use ecsd_lab::Host;
use ecsd_lab::host::PROXY_ADDRESS;
use ecsd_lab::sim::{Event, REGION};

use super::endpoints::Endpoints;
use super::tour::{self, Tour};

#[test]
fn every_call_and_both_websockets_go_through_the_proxy_unless_exempt() {
    let names = Endpoints::ordinary(REGION);
    let host = tour::start(names.lead_to_ipv4_loopback(Host::builder()));
    let assert_direct_only_to = |direct: &[&String], settings: &str| {
        let tour = Tour::begin(&host, &names, settings);
        tour.complete();
        for Event { kind, host: name, proxied, .. } in tour.calls() {
            // Docker delivers the logs, and has proxy settings of its own.
            let is_direct = name == names.logs || direct.contains(&&name);
            assert_eq!(proxied, !is_direct, "whether {kind} was proxied with {settings}");
        }
    };

    // The two lines that AWS's guide gives.
    let exempt = "169.254.169.254,169.254.170.2,/var/run/docker.sock";
    assert_direct_only_to(&[], &format!("HTTP_PROXY={PROXY_ADDRESS}\nNO_PROXY={exempt}"));

    // As where some services have an endpoint in the VPC.
    let exempt = format!("{exempt},{}:443,{},*.s3.{REGION}.amazonaws.com", names.ssm, names.ec2);
    assert_direct_only_to(
        &[&names.ssm, &names.ec2, &names.s3],
        &format!("HTTPS_PROXY=http://{PROXY_ADDRESS}\nNO_PROXY={exempt}"),
    );
}
