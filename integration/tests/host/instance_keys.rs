//! The agent's own credentials, from IMDS or from a file, as they go stale.

use std::time::Duration;

use ecsd_lab::sim::{Channel, DESCRIBE_INSTANCE, IMDS, INSTANCE_STATUS, Keys, REGION, REGISTER};
use ecsd_lab::{Fault, Host, wait};

use crate::support::*;

const TOKEN: &str = "/latest/api/token";
const DOCUMENT: &str = "/latest/dynamic/instance-identity/document";
const SIGNATURE: &str = "/latest/dynamic/instance-identity/signature";
const CREDENTIALS_FILE: &str = "/root/.aws/credentials";

/// How many signed requests ECS has refused for their expired keys.
fn rejections(host: &Host) -> usize {
    let refusals = host.ecs.log().into_iter().filter_map(|event| event.refusal);
    refusals.filter(|refusal| refusal.contains("ExpiredToken")).count()
}

/// The first frames to TCS go out with the start, and would add rejections of their own.
fn await_first_telemetry(host: &Host) {
    host.ecs.await_received(INSTANCE_STATUS, 1);
}

fn restart_imds_with_new_keys(host: &Host) {
    host.ecs.revoke_imds_tokens();
    host.ecs.issue_keys();
    host.ecs.expire_old_keys();
}

#[test]
fn an_unreadable_identity_is_retried_with_a_new_token_and_new_keys() {
    let host = Host::builder().setting(NO_POLLING).start();
    let unauthorized = Fault::error(401, "Unauthorized", "");
    for (path, fault) in
        [(SIGNATURE, unauthorized), (DOCUMENT, Fault::HangUp), (SIGNATURE, Fault::Stall)]
    {
        host.ecs.fail(path, fault.clone());
        let earlier = host.ecs.received(path).len();
        host.sh("systemctl restart ecs");
        host.ecs.await_received(path, earlier + 1);
        let tokens = host.ecs.received(TOKEN).len();
        host.ecs.await_received(TOKEN, tokens + 1);
        host.ecs.await_received(path, earlier + 2);

        restart_imds_with_new_keys(&host);
        let failures = host.ecs.received(path).len();
        host.ecs.await_received(path, failures + 1);
        host.ecs.await_reconnect_after(|| host.ecs.recover(path));
        assert_eq!(rejections(&host), 0, "old keys were kept after {fault:?} on {path}");
        assert_eq!(host.unit("NRestarts"), "0");
    }
}

#[test]
fn the_denial_of_an_optional_call_does_not_renew_the_keys() {
    let host = Host::builder().before_boot(|ecs| ecs.fail(DESCRIBE_INSTANCE, Fault::Deny)).start();
    let tokens = host.ecs.received(TOKEN).len();
    host.await_journal(&["lacks ecs:DescribeContainerInstances"]);
    prove_agent_works(&host);
    assert_eq!(host.ecs.received(TOKEN).len(), tokens);
}

#[test]
fn failures_of_imds_are_retried_at_a_pace_of_their_own() {
    const ROLE: &str = "/latest/meta-data/iam/security-credentials/lab-instance";
    let host = Host::builder().start();
    for path in [SIGNATURE, ROLE] {
        host.ecs.fail_times(path, 7, Fault::error(401, "Unauthorized", ""));
        let earlier = host.ecs.received(path).len();
        host.restart_agent();
        let log = host.ecs.log();
        let times: Vec<_> = log.iter().filter(|event| event.kind == path).skip(earlier).collect();
        let taken = times[7].at.duration_since(times[0].at);
        // With the backoff that is used for ECS, the pauses alone would add up to 45 s.
        assert!(taken.as_secs() < 10, "{taken:#} for seven failures of {path}");
    }
}

#[test]
fn keys_that_one_client_finds_expired_are_renewed_for_all() {
    let host = Host::builder().setting(NO_POLLING).start();
    await_first_telemetry(&host);
    let use_api = || prove_agent_works(&host);
    let use_acs = || host.ecs.await_reconnect_after(|| host.ecs.cut());
    let orders: [[&dyn Fn(); 2]; 2] = [[&use_api, &use_acs], [&use_acs, &use_api]];
    for [finder, beneficiary] in orders {
        let earlier = rejections(&host);
        restart_imds_with_new_keys(&host);
        finder();
        let found = rejections(&host);
        assert!(found > earlier, "the old keys should have been tried");
        beneficiary();
        assert_eq!(rejections(&host), found);
    }
    assert_eq!(host.unit("NRestarts"), "0");
}

#[test]
fn an_imds_and_an_ecs_that_are_minutes_late_are_waited_for_with_backoff() {
    let host = Host::builder()
        .before_boot(|ecs| {
            ecs.fail(IMDS, Fault::HangUp);
            ecs.fail(REGISTER, Fault::server_error());
        })
        .boot();
    let outage = Duration::from_secs(65);
    for (request, channel) in [(IMDS, Channel::Imds), (REGISTER, Channel::Api)] {
        let attempts = || host.ecs.log().iter().filter(|event| event.channel == channel).count();
        wait::until("a first attempt", || attempts() > 0);
        wait::throughout(outage / 2, || assert_eq!(host.ecs.connections(), 0));
        let early = attempts();
        wait::throughout(outage / 2, || assert_eq!(host.ecs.connections(), 0));
        let late = attempts() - early;
        assert!(late < early, "{request} was tried {early} times, and then {late} times");
        host.await_status(&["Waiting for"]);
        host.ecs.recover(request);
    }
    wait::slow_value(outage, "a connection", || (host.ecs.connections() > 0).then_some(()));
    assert_eq!(host.unit("NRestarts"), "0");
}

/// The default profile is a trap: ECS never issued its keys.
fn credentials_file(Keys { id, secret, token }: Keys) -> String {
    format!(
        "[default]\naws_access_key_id = WRONG\naws_secret_access_key = wrong\n\n\
         [fleet]\naws_access_key_id = {id}\naws_secret_access_key = {secret}\naws_session_token = {token}\n"
    )
}

#[test]
fn an_external_host_needs_no_imds_and_follows_its_rotating_credentials_file() {
    let host = Host::builder()
        .setting(NO_POLLING)
        .setting("ECS_EXTERNAL=true")
        .setting(&format!("AWS_DEFAULT_REGION={REGION}"))
        .setting("ECS_ALTERNATE_CREDENTIAL_PROFILE=fleet")
        .file(CREDENTIALS_FILE, &credentials_file(Keys::first()))
        .before_boot(|ecs| ecs.forbid_imds(true))
        .start();
    let registration = host.ecs.await_received(REGISTER, 1);
    assert!(attribute_names(&registration).contains(&"ecs.capability.external"));
    let architecture = host.sh("uname -m").replace("aarch64", "arm64");
    assert_eq!(
        item(&registration["attributes"], "name", "ecs.cpu-architecture")["value"],
        architecture
    );

    await_first_telemetry(&host);
    host.write(CREDENTIALS_FILE, &credentials_file(host.ecs.issue_keys()));
    host.ecs.expire_old_keys();
    prove_agent_works(&host);
    let rejected = rejections(&host);
    assert!(rejected <= 2, "the file was not read again after a rejection: {rejected} of them");

    // Given a minute, the agent finds new keys with no rejection to prompt it.
    host.write(CREDENTIALS_FILE, &credentials_file(host.ecs.issue_keys()));
    wait::throughout(Duration::from_secs(62), || assert_eq!(host.ecs.connections(), 1));
    host.ecs.expire_old_keys();
    prove_agent_works(&host);
    assert_eq!(rejections(&host), rejected);
}
