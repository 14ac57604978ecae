//! `sandfleet manual`: man pages, from the same text as `--help`.

use std::io;
use std::path::Path;

use anyhow::Context;
use clap::{Command, CommandFactory};
use clap_mangen::Man;

use crate::commands::Arguments;

const FOOTER: &str = concat!("sandfleet ", env!("CARGO_PKG_VERSION"));

pub fn write(folder: &Path) -> anyhow::Result<()> {
    let mut top = Arguments::command().disable_help_subcommand(true);
    top.build();
    std::fs::create_dir_all(folder)
        .and_then(|()| write_pages(&top, folder))
        .with_context(|| format!("cannot write to {}: name another folder", folder.display()))
}

fn write_pages(command: &Command, folder: &Path) -> io::Result<()> {
    Man::new(command.clone()).source(FOOTER).generate_to(folder)?;
    command.get_subcommands().try_for_each(|command| write_pages(command, folder))
}
