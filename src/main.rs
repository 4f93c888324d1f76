use clap::Parser;
use sluicebox::command::{self, Cli};

#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

/// Most of our memory is freed by another thread, and with the allocator's defaults a fifth of it lies unused.
#[allow(unsafe_code)] // The allocator reads its options from this symbol, before `main`.
#[unsafe(export_name = "malloc_conf")]
static ALLOCATOR_OPTIONS: &[u8; 54] = b"narenas_ratio:0.5,dirty_decay_ms:1000,tcache_max:8192\0";

fn main() {
    command::prepare_process();
    let cli = Cli::parse();
    // Exits from inside the runtime, since taking down a client whose server is gone can wait for ever.
    actix::System::new().block_on(async { sluicebox::stderr::exit(cli.execute().await) })
}
