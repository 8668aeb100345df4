adaptation_chapter = adaptation_findings = None
