//! An attachment is confirmed when its message and its link are both there, and only then.

use std::time::Duration;

use ecsd_lab::sim::{ATTACH_TASK_ENI, SUBMIT_ATTACHMENT, SUBMIT_TASK};
use ecsd_lab::{Fault, wait};
use serde_json::json;

use super::*;

#[track_caller]
fn announce(host: &Host, eni: &Eni) {
    host.ecs.await_reply("AckRequest", &host.ecs.attach(&web(eni), eni));
}

#[test]
fn message_and_link_may_come_in_either_order_and_are_confirmed_once() {
    let (host, subnet) = start(Host::builder());
    let [early, late, trunk, stranger] = [5, 6, 7, 8].map(Eni::new);
    let early_task = web(&early);
    subnet.plug(&early);
    subnet.plug(&stranger);
    announce(&host, &late);
    host.ecs.await_reply("AckRequest", &host.ecs.attach_trunk(&trunk));
    prove_watcher_works(&host, &subnet);
    let confirmations = || [&early, &late, &trunk].map(|eni| host.ecs.confirmations(eni));
    assert_eq!(confirmations(), [0, 0, 0]);

    host.ecs.await_reply("AckRequest", &host.ecs.attach(&early_task, &early));
    host.ecs.await_attached(&early);
    assert_eq!(confirmations(), [1, 0, 0]);
    subnet.plug(&late);
    host.ecs.await_attached(&late);
    assert_eq!(confirmations(), [1, 1, 0]);
    subnet.plug_trunk(&trunk);
    host.ecs.await_attached(&trunk);

    // A repeated message, a link event and a restart must not count as a new attachment.
    host.ecs.await_reply("AckRequest", &host.ecs.attach(&early_task, &early));
    host.sh(&format!("ip link set {} name renamed up", Subnet::link_name(&late)));
    prove_watcher_works(&host, &subnet);
    host.restart_agent();
    prove_watcher_works(&host, &subnet);
    assert_eq!(confirmations(), [1, 1, 1]);
    assert_eq!(host.ecs.received(SUBMIT_ATTACHMENT).len(), 1);
    let untouched = link_in_host(&host, &stranger).unwrap();
    assert_eq!(untouched["ifname"], Subnet::link_name(&stranger));
    // As on Amazon Linux 2023, systemd-networkd brings every ENI up.
    let has_networkd = host.property("systemd-networkd", "ActiveState") == "active";
    assert_eq!(untouched["operstate"], if has_networkd { "UP" } else { "DOWN" });

    // One message may announce several, and a link is known by its address alone.
    let [first, second] = [9, 10].map(Eni::new);
    let message = json!({
        "taskArn": web(&first).arn(),
        "elasticNetworkInterfaces": [first.json(), second.json()],
        "waitTimeoutMs": 600_000,
    });
    host.ecs.await_reply("AckRequest", &host.ecs.send_message(ATTACH_TASK_ENI, message));
    subnet.plug(&first);
    host.sh(&format!("ip link add odd type bridge; ip link set odd address {}", second.mac()));
    host.ecs.await_attached(&first);
    host.ecs.await_attached(&second);
}

#[test]
fn an_acknowledged_attachment_outlives_the_agent() {
    let (host, subnet) = start(Host::builder());
    let [afterwards, meanwhile, trunk, unheard] = [5, 6, 7, 8].map(Eni::new);
    // ECS will not send these again.
    announce(&host, &afterwards);
    host.kill_agent();
    host.ecs.await_reply("AckRequest", &host.ecs.attach_trunk(&trunk));
    announce(&host, &meanwhile);
    host.sh("systemctl kill --kill-who=main --signal=STOP ecs");
    subnet.plug(&meanwhile);
    subnet.plug_trunk(&trunk);
    host.kill_agent();
    host.ecs.await_attached(&meanwhile);
    host.ecs.await_attached(&trunk);
    assert_eq!(host.ecs.confirmations(&afterwards), 0);
    subnet.plug(&afterwards);
    host.ecs.await_attached(&afterwards);

    host.ecs.fail(SUBMIT_TASK, Fault::server_error());
    let calls = host.ecs.received(SUBMIT_TASK).len();
    subnet.plug(&unheard);
    announce(&host, &unheard);
    host.ecs.await_received(SUBMIT_TASK, calls + 1);
    host.kill_agent();
    host.ecs.recover(SUBMIT_TASK);
    host.ecs.await_attached(&unheard);
}

#[test]
fn a_confirmation_is_repeated_until_ecs_takes_it_and_holds_back_no_other() {
    let (host, subnet) = start(Host::builder());
    let [eni, trunk, stalled] = [5, 6, 7].map(Eni::new);
    host.ecs.fail_times(SUBMIT_TASK, 2, Fault::server_error());
    host.ecs.fail_times(SUBMIT_ATTACHMENT, 2, Fault::HangUp);
    subnet.plug_trunk(&trunk);
    host.ecs.attach_trunk(&trunk);
    attach(&host, &subnet, &web(&eni), &eni);
    host.ecs.await_attached(&trunk);
    for call in [SUBMIT_TASK, SUBMIT_ATTACHMENT] {
        assert_eq!(host.ecs.received(call).len(), 3, "{call}");
    }

    host.ecs.fail_times(SUBMIT_TASK, 1, Fault::Stall);
    subnet.plug(&stalled);
    announce(&host, &stalled);
    host.ecs.await_received(SUBMIT_TASK, 4);
    prove_watcher_works(&host, &subnet);
    assert_eq!(host.ecs.confirmations(&stalled), 0);
    host.ecs.recover(SUBMIT_TASK);
    host.ecs.await_attached(&stalled);
}

#[test]
fn an_attachment_whose_link_comes_too_late_expires_even_while_the_agent_is_down() {
    const WAIT: Duration = Duration::from_secs(2);
    let (host, subnet) = start(Host::builder());
    let [watched, unwatched] = [5, 6].map(Eni::new);
    host.ecs.attach_within(&web(&watched), &watched, WAIT);
    host.await_journal_where(&WARNING, &["did not appear", watched.mac()]);
    subnet.plug(&watched);
    prove_watcher_works(&host, &subnet);

    host.ecs.await_reply("AckRequest", &host.ecs.attach_within(&web(&unwatched), &unwatched, WAIT));
    host.sh("systemctl stop ecs");
    wait::throughout(WAIT, || assert_eq!(host.ecs.confirmations(&unwatched), 0));
    subnet.plug(&unwatched);
    host.restart_agent();
    prove_watcher_works(&host, &subnet);
    assert_eq!([&watched, &unwatched].map(|eni| host.ecs.confirmations(eni)), [0, 0]);

    // The link is still good for a new attachment.
    let again = Eni::new(watched.number());
    announce(&host, &again);
    host.ecs.await_attached(&again);
}
