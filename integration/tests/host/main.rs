//! The agent in a real host, against the simulator. These tests need root: see `scripts/test`.
//!
//! Each test boots a host of its own. To show that something did not happen, a test waits for a
//! later event that proves the agent got past it. None of them sleeps, and only those about
//! a time limit or a long outage look at a clock.

mod accurate_reports;
mod acs;
mod admission;
mod awsvpc;
mod bad_input;
mod cleanup;
mod clients;
mod cloud_init;
mod commands;
mod conditions;
mod config;
mod connect;
mod containers;
mod credentials;
mod datasource;
mod degraded_host;
mod docker_outage;
mod doctor;
mod draining;
mod features;
mod firewall;
mod gate_changes;
mod gate_ordering;
mod gate_polling;
mod gate_variants;
mod guards;
mod host_options;
mod images;
mod instance_keys;
mod introspection;
mod kills;
mod labels;
mod lifecycle;
mod logs;
mod metadata;
mod networking;
mod ordering;
mod outbox;
mod packages;
mod poison;
mod recorded;
mod recovery;
mod registration;
mod reported_bugs;
mod restarts;
mod settings;
mod shared_namespaces;
mod shutdown;
mod size_limits;
mod state;
mod supervision;
mod support;
mod systemd_driver;
mod takeover;
mod telemetry;
mod traffic;
mod unit;
mod vm_only;
mod volumes;
