# Lists the skipped cases in GoogleTest's output, or in ctest's log of it, under their reasons.
/: Skipped$/ { getline reason; next }
/^\[  SKIPPED \] .* ms\)$/ && !seen[$4]++ { cases[reason] = cases[reason] "\n    " $4 }
END { for (reason in cases) print "Skipped: " reason cases[reason] }
