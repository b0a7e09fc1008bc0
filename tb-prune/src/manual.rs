//! Shell completions and the man page, from the same source as the help.

use clap::CommandFactory;
use clap_complete::Shell;
use clap_mangen::Man;
use tb_prune_host::{Error, Result};

use crate::arguments::Arguments;

pub fn completions(shell: Shell) -> Vec<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "tb-prune", &mut script);
    script
}

/// One page, with a section for each subcommand.
pub fn man_page() -> Result<Vec<u8>> {
    render_man_page().map_err(|error| Error::Internal(error.to_string()))
}

fn render_man_page() -> std::io::Result<Vec<u8>> {
    let (mut page, command) = (Vec::new(), Arguments::command());
    let whole = command.get_about().map(ToString::to_string).unwrap_or_default();
    let summary = whole.lines().next().unwrap_or_default().to_owned();
    let main = Man::new(command.clone().about(summary).long_about(whole));
    let main = main.source(concat!("tb-prune ", env!("CARGO_PKG_VERSION")));
    main.render_title(&mut page)?;
    main.render_name_section(&mut page)?;
    page.extend(b".SH SYNOPSIS\n\\fBtb\\-prune\\fR [OPTIONS]\n.br\n\\fBtb\\-prune\\fR COMMAND\n.nf\n");
    main.render_description_section(&mut page)?;
    page.extend(b".fi\n");
    main.render_options_section(&mut page)?;
    for subcommand in command.get_subcommands() {
        let (own, mut sections) = (Man::new(subcommand.clone()), Vec::new());
        own.render_synopsis_section(&mut sections)?;
        own.render_description_section(&mut sections)?;
        own.render_options_section(&mut sections)?;
        let sections = String::from_utf8_lossy(&sections).replace(".SH ", ".SS ");
        page.extend(format!(".SH \"TB\\-PRUNE {}\"\n{sections}", subcommand.get_name().to_uppercase()).bytes());
    }
    Ok(page)
}
