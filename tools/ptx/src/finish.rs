//! Turns rustc's assembly into loadable PTX: checks for its traps, and adds what Rust cannot say.

use crate::Result;

const ENTRY: &str = ".visible .entry ";
/// How `intrinsics` asks for a directive in its entry's header.
const DIRECTIVE: &str = "// entry:";

/// Gives a preamble, then entries that need nothing but the preamble.
pub fn finish(assembly: &str) -> Result<String> {
    if let Some(line) = assembly.lines().find(|line| line.contains(".func") || line.starts_with(".global")) {
        return Err(format!(
            "the PTX needs `{}`, but nothing is linked. Look for a path that can panic (an index that is not \
             constant, a division by what may be zero) or a constant table.",
            line.trim()
        )
        .into());
    }
    let mut parts = assembly.split(ENTRY);
    let mut ptx = without_comments(parts.next().unwrap_or_default());
    for entry in parts {
        let name = entry.split('(').next().unwrap_or_default();
        if entry.contains("__local_depot") {
            return Err(format!("{name} keeps an array in local memory. Index arrays with constants only.").into());
        }
        let (header, body) = entry.split_once("\n{").ok_or_else(|| format!("{name} has no body"))?;
        let holds_tensor_maps = body.contains("cvta.param");
        let header = if holds_tensor_maps { header.replace(".align 16", ".align 64") } else { header.to_owned() };
        let directives: String = body.lines().filter_map(|line| line.trim().strip_prefix(DIRECTIVE)).collect();
        ptx += &without_comments(&format!("{ENTRY}{header}\n{directives}\n{{{body}"));
    }
    Ok(ptx)
}

fn without_comments(text: &str) -> String {
    let code = text.lines().map(|line| line.split("//").next().unwrap_or_default().trim());
    code.filter(|line| !line.is_empty() && !line.starts_with("/*")).flat_map(|line| [line, "\n"]).collect()
}

#[cfg(test)]
mod tests {
    use super::finish;

    #[test]
    fn directives_move_to_the_header() {
        let assembly = ".version 8.0\n.visible .entry k(\n.param .align 16 .b8 k_param_0[8]\n)\n{\n\t// entry: .maxntid 32\ncvta.param;\n}\n";
        let expected =
            ".version 8.0\n.visible .entry k(\n.param .align 64 .b8 k_param_0[8]\n)\n.maxntid 32\n{\ncvta.param;\n}\n";
        assert_eq!(finish(assembly).unwrap(), expected);
    }

    #[test]
    fn calls_and_local_arrays_are_refused() {
        assert!(finish(".extern .func panic;\n").unwrap_err().to_string().contains("panic"));
        let local = ".visible .entry k()\n{\n.local .b8 __local_depot0[8];\n}\n";
        assert!(finish(local).unwrap_err().to_string().starts_with("k keeps an array"));
    }
}
