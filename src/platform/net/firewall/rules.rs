//! The agent's iptables rules, and the changes needed to install them on a host.

use std::fmt::Write;

use super::Family;
use crate::domain::config::{
    Firewall, IMDS_IPV4, IMDS_IPV6, INTROSPECTION_PORT, TASK_ADDRESS, TASK_PORT,
};
use crate::platform::net::{AWSVPC_BRIDGE, DOCKER_BRIDGE};

/// Where requests to the task port come from: the host itself, tasks, and Docker's other networks.
const LOCAL_INTERFACES: [&str; 4] = ["lo", DOCKER_BRIDGE, AWSVPC_BRIDGE, "br-+"];

/// Rules that only work together, each to be placed above the one before.
struct RuleSet {
    table: &'static str,
    /// Each starts with its chain, and is spelled as `iptables-save` does.
    rules: Vec<String>,
    is_wanted: bool,
}

#[derive(Debug, Default, PartialEq)]
pub struct Changes {
    /// For `iptables-restore --noflush`.
    pub script: String,
    pub added: usize,
}

pub fn introspection_drop_rule() -> String {
    format!("INPUT ! -i lo -p tcp -m tcp --dport {INTROSPECTION_PORT} -j DROP")
}

/// awsvpc tasks have a setting of their own.
pub fn imds_block_rule(family: Family) -> String {
    let address = match family {
        Family::V4 => format!("{IMDS_IPV4}/32"),
        Family::V6 => format!("{IMDS_IPV6}/128"),
    };
    format!("FORWARD -d {address} ! -i {AWSVPC_BRIDGE} -j DROP")
}

/// The redirects come last, so that nothing is ever reachable before the DROP rules are in place.
fn rule_sets(
    family: Family,
    config: Option<Firewall>,
    custom_bridge: Option<&str>,
) -> Vec<RuleSet> {
    let introspection = RuleSet {
        table: "filter",
        rules: vec![
            introspection_drop_rule(),
            format!(
                "INPUT -i {DOCKER_BRIDGE} -p tcp -m tcp --dport {INTROSPECTION_PORT} -j ACCEPT"
            ),
        ],
        is_wanted: config.is_some_and(|config| config.protect_introspection),
    };
    // On every bridge, since the name of Docker's own may not be known yet. In the `filter` table, Docker
    // would put its ACCEPT above this whenever it starts.
    let imds_block = RuleSet {
        table: "mangle",
        rules: vec![imds_block_rule(family)],
        is_wanted: config.is_some_and(|config| config.block_bridge_imds),
    };
    if family == Family::V6 {
        return vec![introspection, imds_block];
    }
    let unsolicited = "-m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT";
    let loopback = RuleSet {
        table: "filter",
        rules: vec![format!("INPUT ! -s 127.0.0.0/8 -d 127.0.0.0/8 {unsolicited} -j DROP")],
        is_wanted: config.is_some_and(|config| config.protect_loopback),
    };
    // Upstream lacks this one. Without `rp_filter`, a datagram gets past the other by naming a
    // loopback address as its sender.
    let spoofed =
        RuleSet { rules: vec!["INPUT -s 127.0.0.0/8 ! -i lo -j DROP".into()], ..loopback };
    let redirect = |chain, target: String| RuleSet {
        table: "nat",
        rules: vec![format!("{chain} -d {TASK_ADDRESS}/32 -p tcp -m tcp --dport 80 -j {target}")],
        is_wanted: config.is_some(),
    };
    // For a host that drops whatever no rule accepts.
    let admit = |start: String| RuleSet {
        table: "filter",
        rules: vec![format!(
            "{start} -p tcp -m tcp --dport {TASK_PORT} -m conntrack --ctstate DNAT -j ACCEPT"
        )],
        is_wanted: config.is_some(),
    };
    // Another name would need quoting, and `iptables-save` would spell it differently.
    let is_plain =
        |name: &&str| name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    let interfaces = LOCAL_INTERFACES.into_iter().chain(custom_bridge.filter(is_plain));
    let admitted = interfaces.map(|name| format!("INPUT -d 127.0.0.1/32 -i {name}"));
    let admitted = admitted.chain(["OUTPUT -d 127.0.0.1/32".into()]).map(admit);
    let redirects = [
        redirect("PREROUTING", format!("DNAT --to-destination 127.0.0.1:{TASK_PORT}")),
        redirect("OUTPUT", format!("REDIRECT --to-ports {TASK_PORT}")),
    ];
    admitted.chain([spoofed, loopback, introspection, imds_block]).chain(redirects).collect()
}

pub fn all(
    family: Family,
    custom_bridge: Option<&str>,
) -> impl Iterator<Item = (&'static str, String)> + use<> {
    let sets = rule_sets(family, None, custom_bridge).into_iter();
    sets.flat_map(|set| set.rules.into_iter().map(move |rule| (set.table, rule)))
}

/// `listing` is the output of `iptables-save`. Without a config, none of the rules is wanted.
pub fn changes(
    family: Family,
    config: Option<Firewall>,
    custom_bridge: Option<&str>,
    listing: &str,
) -> Changes {
    let (sets, mut changes) = (rule_sets(family, config, custom_bridge), Changes::default());
    for table in ["filter", "mangle", "nat"] {
        let section = listing.lines().skip_while(|line| line.strip_prefix('*') != Some(table));
        let present: Vec<_> = (section.take_while(|&line| line != "COMMIT"))
            .filter_map(|line| Some(line.strip_prefix("-A ")?.trim_end()))
            .collect();
        let mut commands = String::new();
        for set in sets.iter().filter(|set| set.table == table) {
            changes.added += set.reconcile(&present, &mut commands);
        }
        if !commands.is_empty() {
            changes.script += &format!("*{table}\n{commands}COMMIT\n");
        }
    }
    changes
}

impl RuleSet {
    /// Returns how many rules it adds.
    fn reconcile(&self, present: &[&str], commands: &mut String) -> usize {
        let mut added = 0;
        let mut command = |action, rule| writeln!(commands, "{action} {rule}").unwrap_or_default();
        for rule in &self.rules {
            // A host built by hand may have a rule more than once.
            let copies = present.iter().filter(|line| *line == rule).count();
            // Once a lower rule has been put on top, the ones that belong above it must move too.
            let must_delete = !self.is_wanted || added > 0 || is_unreachable(rule, present);
            (0..copies).filter(|_| must_delete).for_each(|_| command("-D", rule));
            if self.is_wanted && (copies == 0 || must_delete) {
                command(if self.table == "nat" { "-A" } else { "-I" }, rule);
                added += 1;
            }
        }
        added
    }
}

/// Whether it is an `ACCEPT` below a rule that refuses every packet, as after a restore of saved rules.
fn is_unreachable(rule: &str, present: &[&str]) -> bool {
    let chain = rule.split(' ').next();
    let refuses_all = |line: &&str| {
        let words: Vec<_> = line.split(' ').take(3).collect();
        matches!(words[..], [its, "-j", "DROP" | "REJECT"] if Some(its) == chain)
    };
    rule.ends_with("-j ACCEPT") && present.iter().take_while(|&&line| line != rule).any(refuses_all)
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALL: Option<Firewall> = Some(Firewall {
        protect_loopback: true,
        protect_introspection: true,
        block_bridge_imds: false,
    });
    const ACCEPT: &str = "INPUT -i docker0 -p tcp -m tcp --dport 51678 -j ACCEPT";
    const DROP: &str = "INPUT ! -i lo -p tcp -m tcp --dport 51678 -j DROP";

    #[test]
    fn rules_that_were_added_are_found_again() {
        let first = changes(Family::V4, ALL, None, "");
        assert_eq!(first.added, 11);
        assert_eq!(
            changes(Family::V4, ALL, None, &first.script.replace("-I", "-A")),
            Changes::default()
        );
    }

    #[test]
    fn the_accept_rule_stays_above_a_restored_drop_rule() {
        let listing = format!("*mangle\n-A {DROP}\nCOMMIT\n*filter\n-A {ACCEPT}\nCOMMIT\n");
        assert_eq!(
            changes(Family::V6, ALL, None, &listing).script,
            format!("*filter\n-I {DROP}\n-D {ACCEPT}\n-I {ACCEPT}\nCOMMIT\n")
        );
    }

    #[test]
    fn an_exception_below_a_final_refusal_is_moved_to_the_top() {
        let refusal = "INPUT -j REJECT --reject-with icmp6-adm-prohibited";
        let listing = format!("*filter\n-A {refusal}\n-A {ACCEPT}\n-A {DROP}\nCOMMIT\n");
        assert_eq!(
            changes(Family::V6, ALL, None, &listing).script,
            format!("*filter\n-D {ACCEPT}\n-I {ACCEPT}\nCOMMIT\n")
        );
    }

    #[test]
    fn every_copy_is_removed_and_no_rule_of_the_operators() {
        let listing = format!("*filter\n-A {DROP}\n-A INPUT -j DROP\n-A {DROP}\nCOMMIT\n");
        assert_eq!(
            changes(Family::V4, None, None, &listing).script,
            format!("*filter\n-D {DROP}\n-D {DROP}\nCOMMIT\n")
        );
    }
}
