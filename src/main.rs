use std::process::ExitCode;

fn main() -> ExitCode {
    maglev_lb::cli::main()
}
