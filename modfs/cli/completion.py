"""Shell completion.

Click's own scripts cut a URI at its colon and put a space after a directory. These ask modfs for
commands, options and URIs, and leave local paths to the shell.
"""

from __future__ import annotations

import click
from click.shell_completion import ShellComplete, split_arg_string

_SCRIPTS = {
    "bash": r"""
_modfs() {
    local line=${COMP_LINE:0:COMP_POINT} candidate
    local word=${line##*[[:space:]]}
    local kept=${word%"$2"}  # Bash replaces only what follows the last colon.
    COMPREPLY=()
    while IFS= read -r candidate; do
        [[ $candidate == */ ]] && compopt -o nospace 2>/dev/null
        printf -v candidate %q "$candidate"
        COMPREPLY+=("${candidate#"$kept"}")
    done < <("$1" completion bash --line "$line" 2>/dev/null)
}
complete -o default -F _modfs modfs
""",
    "zsh": r"""
#compdef modfs
_modfs() {
    local -a found
    found=(${(f)"$($words[1] completion zsh --line "${words[1,CURRENT-1]} $PREFIX" 2>/dev/null)"})
    (( $#found )) || { _files; return }
    compadd -S '' -- ${(M)found:#*/}
    compadd -- ${found:#*/}
    return 0
}
if [[ $zsh_eval_context[-1] == loadautofunc ]]; then _modfs "$@"; else compdef _modfs modfs; fi
""",
    "fish": r"""
function __modfs_complete
    set -l found (modfs completion fish --line (commandline -cp | string collect) 2>/dev/null)
    if set -q found[1]
        printf '%s\n' $found
    else
        __fish_complete_path (commandline -ct)
    end
end
complete --command modfs --no-files --arguments '(__modfs_complete)'
""",
}


@click.command()
@click.argument("shell", type=click.Choice(list(_SCRIPTS)))
@click.option("--line", hidden=True, help="Print the candidates for this line's last word.")
@click.pass_context
def completion(ctx: click.Context, shell: str, line: str | None) -> None:
    """Print the script that completes commands and URIs in a shell.

    \b
    Examples:
      eval "$(modfs completion bash)"    # in ~/.bashrc
      eval "$(modfs completion zsh)"     # in ~/.zshrc, after compinit
      modfs completion fish | source     # in ~/.config/fish/config.fish
    """
    if line is None:
        click.echo(_SCRIPTS[shell].strip())
        return
    *words, last = split_arg_string(line + "_")  # The mark keeps an empty last word.
    completer = ShellComplete(ctx.find_root().command, {}, "modfs", "_MODFS_COMPLETE")
    for item in completer.get_completions(words[1:], last[:-1]):
        if item.type == "plain" and item.value.isprintable():
            click.echo(item.value)
