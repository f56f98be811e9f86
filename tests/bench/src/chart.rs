// SPDX-License-Identifier: GPL-2.0

//! A bar chart of our instructions as a share of C's.

use crate::cases::{Kind, Mark, CASES};
use crate::{measure::Unit, report::Results};

const LEFT: f64 = 300.0;
/// The length of C's bar.
const FULL: f64 = 400.0;
const ROW: usize = 26;

pub fn svg(results: &Results) -> String {
    let mut bars = String::new();
    let mut y = 40;
    for case in CASES.iter().filter(|case| case.kind == Kind::Cost) {
        let (Mark::Ratio(mark), Some(ratio)) = (case.mark, results.ratio(case, Unit::Instructions))
        else {
            continue;
        };
        let (ours, mark, baseline) = (FULL / ratio, LEFT + FULL / mark, y + 14);
        bars += &format!(
            r##"<text x="{}" y="{baseline}" text-anchor="end">{}</text>
<rect x="{LEFT}" y="{y}" width="{FULL}" height="18" fill="#ddd"/>
<rect x="{LEFT}" y="{y}" width="{ours:.1}" height="18" fill="#c8552b"/>
<path d="M{mark:.1} {y}v18" stroke="#000" stroke-width="2"/>
<text x="{}" y="{baseline}">{ratio:.1}×</text>
"##,
            LEFT - 8.0,
            case.title,
            LEFT + FULL.max(ours) + 8.0,
        );
        y += ROW;
    }
    format!(
        r##"<!-- SPDX-License-Identifier: GPL-2.0 -->
<svg xmlns="http://www.w3.org/2000/svg" width="770" height="{}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="#fff"/>
<text x="385" y="22" text-anchor="middle" font-weight="bold">Instructions per operation: Rust (orange), C (grey) and the mark (black). Shorter is better.</text>
{bars}</svg>
"##,
        y + 8
    )
}
