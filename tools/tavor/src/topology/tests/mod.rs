// SPDX-License-Identifier: GPL-2.0

mod forms;
mod hosts;

use super::*;

/// A switch with an aggregation node on port 65, a second switch on two cables, and a CA on each.
const SAMPLE: &str = r#"#
# Initiated from node 00000000000000c2 port 00000000000000c2

vendid=0x2c9
devid=0xd2f2
sysimgguid=0xa1
switchguid=0xa1(a1)
Switch	65 "S-00000000000000a1"		# "MF0;leaf:Q/U1" enhanced port 0 lid 73 lmc 0
[1]	"H-00000000000000c1"[2](c1) 		# "host   "one" #1" lid 647 4xHDR
[35]	"S-00000000000000a2"[3]		# "spine" lid 9 4xNDR s=4 w=2 v=4
[36]	"S-00000000000000a2"[4]		# "spine" lid 9 2xNDR
[65]	"H-00000000000000b1"[1](b1) 		# "Aggregation Node" lid 5 4xNDR

switchguid=0xa2(a2)
Switch	8 "S-a2"		# "spine" base port 0 lid 9 lmc 0
[1]	"H-00000000000000c2"[1](c2) w=2	# "host two" lid 12 4xNDR
[3]	"S-00000000000000a1"[35]		# "MF0;leaf:Q/U1" lid 73 4xNDR
[4][ext 1]	"S-00000000000000a1"[36]		# "MF0;leaf:Q/U1" lid 73 2xNDR

sysimgguid=0xa1
caguid=0xb1
Ca	1 "H-00000000000000b1"		# "Aggregation Node"
[1](b1) 	"S-00000000000000a1"[65]		# lid 5 lmc 0 "MF0;leaf:Q/U1" lid 73 4xNDR

caguid=0xc1
Ca	2 "H-00000000000000c1"		# "host   "one" #1"
[2](c1) 	"S-00000000000000a1"[1]		# lid 647 lmc 0 "MF0;leaf:Q/U1" lid 73 4xHDR

caguid=0xc2
Ca	1 "H-00000000000000c2"		# "host two"
[1](c2) 	"S-00000000000000a2"[1]		# lid 12 lmc 2 "spine" lid 9 4xNDR
"#;

fn sample() -> Topology {
    Topology::parse(SAMPLE).unwrap()
}

fn has_note(topology: &Topology, start: &str) -> bool {
    topology.notes().iter().any(|note| note.starts_with(start))
}

fn refusal(text: &str) -> String {
    Topology::parse(text).unwrap_err().to_string()
}

#[test]
fn reads_nodes_addresses_and_rates() {
    let topology = sample().built();
    let counts = (
        topology.count(Kind::Switch),
        topology.count(Kind::Ca),
        topology.link_count(),
    );
    assert_eq!(counts, (2, 3, 5));
    let [leaf, spine, _, _, host] = &topology.nodes[..] else {
        panic!("not five nodes");
    };
    assert_eq!(
        (leaf.ports(), leaf.device, &*leaf.description),
        (65, 0xd2f2, "MF0;leaf:Q/U1")
    );
    assert_eq!(
        (
            leaf.addresses[0].lid,
            leaf.enhanced_port0,
            spine.enhanced_port0
        ),
        (73, true, false)
    );
    assert_eq!(
        host.addresses[1],
        Address {
            guid: 0xc2,
            lid: 12,
            lmc: 2
        }
    );
    let rates: Vec<_> = topology
        .links
        .iter()
        .map(|link| link.rate.to_string())
        .collect();
    assert_eq!(rates, ["4xSDR", "4xNDR", "2xNDR", "4xNDR", "4xSDR"]);
}

#[test]
fn tavors_replace_the_initiator_and_a_far_host_but_no_aggregation_node() {
    let topology = sample().built();
    assert_eq!(
        topology.replaced(),
        [(0xc2, "host two"), (0xc1, r#"host   "one" #1"#)]
    );
    assert_eq!(topology.nodes[3].ports(), 2);
    assert_eq!(topology.nodes[3].addresses[1].lid, 647);
    assert_eq!(topology.links[0].ends[1], End { node: 3, port: 1 });
}

#[test]
fn line_ends_spacing_and_case_make_no_difference() {
    for variant in [
        SAMPLE.replace('\n', "\r\n"),
        SAMPLE.replace('\n', "\r"),
        SAMPLE.replace('\n', " \n\n\t "),
        SAMPLE.replace(['\t', ' '], "\u{a0}"),
        SAMPLE
            .replace('[', " [ ")
            .replace(']', " ] ")
            .replace("guid=", "guid = "),
        SAMPLE
            .replace("Switch", "SWITCH")
            .replace("Ca\t", "ca\t")
            .replace("lid", "LID")
            .replace("4xNDR", "4Xndr"),
        SAMPLE.replace("0xa", "0XA").replace("\"S-a2", "\"s-A2"),
        format!("\u{feff}{SAMPLE}"),
        format!("Non-Chassis Nodes\n{}", SAMPLE.trim_end()),
    ] {
        assert_eq!(Topology::parse(&variant), Ok(sample()), "{variant}");
    }
}

#[test]
fn reads_utf16_files() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let text = format!("\u{feff}{SAMPLE}");
    std::fs::write(
        &file,
        text.encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect::<Vec<_>>(),
    )
    .unwrap();
    assert_eq!(Topology::read(file.path()), Ok(sample()));
}

#[test]
fn a_hand_written_file_needs_no_guids() {
    let topology = Topology::parse("Hca 1 \"a\"\n[1] \"b\"[1]\nHca 1 \"b\"\n[1] \"a\"[1]").unwrap();
    let [(a, first), (b, second)] = topology.replaced()[..] else {
        panic!("not two HCAs");
    };
    assert_eq!((first, second), ("a", "b"));
    assert_ne!(a, b);
}

#[test]
fn a_file_cut_anywhere_is_refused_with_a_line() {
    for end in SAMPLE.find("vendid").unwrap() + 1..SAMPLE.trim_end().len() {
        let text = &SAMPLE[..end];
        // Cut before its first cable, it is a fabric of one switch.
        let reason = refusal(text);
        assert!(
            reason.starts_with("line ") || !text.contains('['),
            "{reason} for {text}"
        );
    }
}

#[test]
fn contradictions_are_refused_with_their_line() {
    for (old, new, expected) in [
        (
            "[36]\t",
            "[66]\t",
            "line 11: port 66 is beyond the node's last, 65",
        ),
        (
            "[36]\t\"S",
            "[35]\t\"S",
            "line 11: port 35 is already on line 10",
        ),
        ("a2\"[3]", "a2\"[4]", "line 10: line 18 cables port 4 of"),
        (
            "a2\"[3]",
            "a2\"[5]",
            "line 10: port 5 of \"S-00000000000000a2\" is not listed",
        ),
        ("a2\"[3]", "a1\"[35]", "line 10: a port is cabled to itself"),
        (
            "a2\"[3]",
            "a3\"[3]",
            "line 10: node \"S-00000000000000a3\" is not in the file",
        ),
        (
            "caguid=0xc2",
            "caguid=0xc1",
            "line 30: node GUID 0xc1 is already on line 26",
        ),
        (
            "[1](b1) \t\"S",
            "[1](b2) \t\"S",
            "line 12: line 23 gives port 1 of",
        ),
        ("(c2)", "(c1)", "line 31: port GUID 0xc1 is also on line 27"),
        (
            "lid 12 lmc 2",
            "lid 49152 lmc 2",
            "line 31: expected a lid from 0 to 49151",
        ),
        (
            "Switch\t8",
            "Switch\t255",
            "line 15: expected a number from 1 to 254",
        ),
        (
            "two\"\n",
            &format!("{:64}\"\n", "two"),
            "line 30: the description is longer",
        ),
        (
            "devid",
            "colour",
            "line 5: expected a node, a port or a setting",
        ),
        (
            "devid=0xd2f2",
            "width=8",
            "line 5: ibsim's setting \"width\" is not",
        ),
        (
            "devid=0xd2f2",
            "include \"a\"",
            "line 5: ibsim's directive \"include\" is not",
        ),
        (
            "caguid=0xc2",
            "Ca 1 \"stray\"\ncaguid=0xc2",
            "line 29: no cables lead from this node",
        ),
        (
            "devid",
            "a\x07b",
            r#"line 5: expected a node, a port or a setting, found "a\u{7}b"#,
        ),
    ] {
        let reason = refusal(&SAMPLE.replace(old, new));
        assert!(reason.starts_with(expected), "{reason}");
    }
}

#[test]
fn what_is_printed_reads_back() {
    for topology in [
        sample(),
        Topology::default(),
        Topology::fat_tree(3, 2, 4).unwrap(),
    ] {
        let text = topology.to_string();
        assert_eq!(Topology::parse(&text).unwrap().to_string(), text);
        assert_eq!(
            Topology::parse(&text).unwrap().replaced(),
            topology.replaced()
        );
    }
}

#[test]
fn a_full_subnet_fits() {
    let topology = Topology::parse(&Topology::fat_tree(250, 4, 196).unwrap().to_string()).unwrap();
    assert_eq!(
        (topology.nodes.len(), topology.link_count()),
        (49_254, 50_000)
    );
}

#[test]
fn sizes_past_the_limits_are_refused() {
    let nodes = |count, ports| {
        (0..count)
            .map(|n| format!("Switch {ports} \"{n}\"\n"))
            .collect::<Vec<_>>()
            .concat()
    };
    assert_eq!(
        refusal(&nodes(70_000, 1)),
        "line 65537: the fabric is past the limit of 65536 nodes"
    );
    assert_eq!(
        refusal(&nodes(9000, 128)),
        "line 8193: the fabric is past the limit of 1048576 ports"
    );
    for (leaves, spines, hosts) in [
        (0, 1, 1),
        (255, 1, 1),
        (2, 0, 2),
        (2, 200, 200),
        (1, 1, 0),
        (2, 1, usize::MAX),
    ] {
        assert!(Topology::fat_tree(leaves, spines, hosts).is_err());
    }
}
