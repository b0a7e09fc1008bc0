//! The program.

fn main() -> std::process::ExitCode {
    tb_prune::main(std::env::args_os().skip(1).collect()).into()
}
