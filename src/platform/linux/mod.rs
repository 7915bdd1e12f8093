//! The kernel and the local file system: processes, files, memory, and running other programs.

pub mod blocking;
pub mod command;
pub mod config_files;
pub mod disk_probe;
pub mod files;
pub mod kernel_log;
pub mod machine;
pub mod oom_counter;
pub mod processes;
pub mod run_files;
pub mod run_socket;
