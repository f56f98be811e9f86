// SPDX-License-Identifier: GPL-2.0

//! Files as people have them.

use super::*;
use std::io::{self, repeat};

/// What `ibnetdiscover` prints of a switch with a two-port host and a one-port host.
const CLEAN: &str = r#"switchguid=0x100(100)
Switch	4 "S-0000000000000100"		# "oak" base port 0 lid 1 lmc 0
[1]	"H-0000000000000010"[1](11) 		# "ann's hca0" lid 10 4xQDR
[2]	"H-0000000000000020"[1](20) 		# "bob hca0" lid 11 4xQDR
[3]	"H-0000000000000010"[2](12) 		# "ann's hca0" lid 12 1xDDR

caguid=0x10
Ca	2 "H-0000000000000010"		# "ann's hca0"
[1](11) 	"S-0000000000000100"[1]		# lid 10 lmc 0 "oak" lid 1 4xQDR
[2](12) 	"S-0000000000000100"[3]		# lid 12 lmc 0 "oak" lid 1 1xDDR

caguid=0x20
Ca	1 "H-0000000000000020"		# "bob hca0"
[1](20) 	"S-0000000000000100"[2]		# lid 11 lmc 0 "oak" lid 1 4xQDR
"#;

/// The same from `ibnetdiscover -p`.
const PORTS: &str = "\
CA    12  2 0x0000000000000012 1x DDR - SW     1  3 0x0000000000000100 ( 'ann's hca0' - 'oak' )
CA    10  1 0x0000000000000011 4x QDR - SW     1  1 0x0000000000000100 ( 'ann's hca0' - 'oak' )
SW     1  4 0x0000000000000100 4x ???                                    'oak'
SW     1  3 0x0000000000000100 1x DDR - CA    12  2 0x0000000000000012 ( 'oak' - 'ann's hca0' )
SW     1  2 0x0000000000000100 4x QDR - CA    11  1 0x0000000000000020 ( 'oak' - 'bob hca0' )
SW     1  1 0x0000000000000100 4x QDR - CA    10  1 0x0000000000000011 ( 'oak' - 'ann's hca0' )
CA    11  1 0x0000000000000020 4x QDR - SW     1  2 0x0000000000000100 ( 'bob hca0' - 'oak' )
";

const WARNINGS: &str = "ibwarn: [42] _do_madrpc: recv failed: Connection timed out
src/query_smp.c:197; umad (DR path slid 0; dlid 0; 0,1,4 Attr 0x11:0) bad status 110
DR path slid 0; dlid 0; 0,1 -> new Switch {0000000000000100} portnum 0 lid 1-1 \"oak\"
";

fn parse(text: &str) -> Topology {
    Topology::parse(text).unwrap_or_else(|error| panic!("{error} in\n{text}"))
}

#[test]
fn what_a_terminal_adds_makes_no_difference_in_either_form() {
    for text in [CLEAN, PORTS] {
        let between = |marks: &str| text.replace('\n', &format!("\n{marks}"));
        for variant in [
            text.into(),
            between(WARNINGS),
            format!("{WARNINGS}{text}"),
            format!("Switch 2 is down today\nTERM=xterm\n[root@a ~]# ibnetdiscover\n{text}a:~$ "),
            format!("```\n$ ibnetdiscover\n{text}[1]+  Done\n```\n"),
            format!("\x1b[01;32mroot@a\x1b[00m:~# ibnetdiscover\n{text}~\n~\n(END)"),
            between("--More--(45%)"),
            between("\x1b[7m--More--\x1b[27m\r\x1b[K"),
            between("--More--\x08\x08 \x08"),
            between(":\nlines 1-23/80 45%\n"),
            text.replace('\n', "\x1b[m\r\n"),
            text.replace('\t', "        "),
            text.replace('\t', ""),
            text.replace("  ", " "),
            text.trim_end().into(),
        ] {
            assert_eq!(parse(&variant), parse(CLEAN), "{variant}");
        }
    }
}

#[test]
fn skipped_lines_are_named_and_then_counted() {
    let notes = parse(&format!("\n{}{CLEAN}", WARNINGS.repeat(3))).notes();
    assert!(notes[0].starts_with("line 2: skipped \"ibwarn: [42]"));
    assert_eq!(notes[5], "4 more lines were skipped");
}

#[test]
fn foreign_text_inside_the_fabric_is_refused() {
    for (text, expected) in [
        (CLEAN.replace("[2]\t", "2]\t"), "line 4: expected a node"),
        (CLEAN.replace("Ca\t1", "Cq\t1"), "line 13: expected a node"),
        (CLEAN.replace("caguid=0x20", "$ ls"), "line 12: expected a"),
        ("Swich 8 \"a\"\n[1] \"b\"[1]".into(), "line 1: expected a"),
        (CLEAN.replacen('"', "“", 1), "line 2: expected '\"'"),
        (format!("{CLEAN}{PORTS}"), "line 15: the file mixes"),
        (format!("{PORTS}{CLEAN}"), "line 8: the file mixes"),
        (
            PORTS.replace("CA    11  1 0x0000000000000020 4x", "CA 11 1 0x11 4x"),
            "line 7: port GUID 0x11",
        ),
        ("\nCA 'mlx5_0'\n".into(), "line 2: no nodes: expected the"),
    ] {
        assert!(refusal(&text).starts_with(expected), "{}", refusal(&text));
    }
}

#[test]
fn the_ports_form_cut_anywhere_is_refused_with_a_line() {
    for end in 1..PORTS.trim_end().len() {
        let reason = refusal(&PORTS[..end]);
        assert!(reason.starts_with("line "), "{reason} at {end}");
    }
}

#[test]
fn a_port_with_lid_65535_has_none() {
    let expected = parse(&CLEAN.replace("lid 11", "lid 0"));
    for text in [
        CLEAN.replace("lid 11", "lid 65535"),
        PORTS.replace("   11", "65535"),
    ] {
        assert_eq!(parse(&text), expected);
        assert!(parse(&text).notes().concat().contains("has no LID yet"));
    }
}

#[test]
fn the_oldest_form_has_descriptions_without_quotes() {
    let mut text = CLEAN.replace("switchguid=0x100(100)", "switchguids=0x100");
    for (old, new) in [
        ("# \"oak\"", "# oak"),
        ("hca0\"\n", "hca0\n"),
        ("\"\t\t# \"", "\"\t\t# "),
        ("Ca\t", "Hca\t"),
        ("caguid", "hcaguids"),
        (" \"oak\" lid 1", ""),
    ] {
        text = text.replace(old, new);
    }
    assert_eq!(parse(&text), parse(CLEAN));
    let typed = parse("Ca 1 \"a\" # my host\n[1] \"b\"[1]\nCa 1 \"b\"\n[1] \"a\"[1]");
    assert_eq!(typed.replaced()[0].1, "a");
}

#[test]
fn rates_are_read_in_every_spelling() {
    for (here, there, rate, note) in [
        ("w=12", "w=12", "12xSDR", ""),
        ("w=4", "", "4xSDR", ""),
        ("w=1", "", "1xSDR", ""),
        ("w=2 s=4", "# lid 3 s=4 w=2 v=4", "4xQDR", ""),
        ("w=3 s=7 e=3", "", "4xEDR", ""),
        ("4xQDR", "# 4xQDR", "4xQDR", ""),
        ("# \"b\" lid 3 12x", "DDR", "12xDDR", ""),
        ("1x FDR", "", "1xFDR", ""),
        (
            "# 4xDDR",
            "# 1xDDR",
            "1xDDR",
            "line 3: the link is 4xDDR here",
        ),
        ("# 2x faster", "", "4xSDR", ""),
        (
            "w=12",
            "w=1",
            "1xSDR",
            "line 3: the link is 12xSDR here but 1xSDR",
        ),
        (
            "w=12",
            "# 4xHDR",
            "4xHDR",
            "line 3: the link is 12xHDR here",
        ),
        ("# lid 3 4x???", "", "4xSDR", "line 3: skipped \"4x???\""),
        ("q=1", "", "4xSDR", "line 3: skipped \"q=1\""),
        (
            "# 4xXDR",
            "",
            "4xXDR",
            "line 3: the 4xXDR link runs at 4xNDR",
        ),
    ] {
        let topology = parse(&format!(
            "Switch 2 \"a\"\n[1] \"x\"[1]\n[2] \"b\"[2] {here}\nSwitch 2 \"b\"\n[1] \"y\"[1]\n[2] \"a\"[2] {there}
            Hca 1 \"x\"\n[1] \"a\"[1]\nHca 1 \"y\"\n[1] \"b\"[1]\n"
        ));
        assert_eq!(topology.links[1].rate.to_string(), rate, "{here}");
        let notes = topology.notes().concat();
        assert!(
            notes.starts_with(note) && notes.is_empty() == note.is_empty(),
            "{notes}"
        );
    }
}

/// The inputs have no end, so a reader that kept or awaited all of one would never return.
#[test]
fn f59_endless_input_is_refused_at_a_line() {
    let refusal = |start: &str, byte| {
        let input = io::Cursor::new(start.to_owned()).chain(repeat(byte));
        parse::parse(input).unwrap_err().to_string()
    };
    let long = "the line is past the limit of 65536 bytes";
    assert_eq!(refusal("", 0xff), format!("line 1: {long}"));
    assert_eq!(refusal("\nCa 1 \"", b'a'), format!("line 2: {long}"));
    assert_eq!(
        refusal("", b'\n'),
        "line 8388609: the file is past the limit of 8388608 lines"
    );
}

#[test]
fn a_comment_may_have_any_length() {
    let text = format!("# {}\n{CLEAN}", "é".repeat(1 << 20));
    assert_eq!(parse(&text), parse(CLEAN));
}
