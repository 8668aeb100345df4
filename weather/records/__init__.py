"""The type of every stored record. Nothing here needs torch, and a field's name is its key in the file.

    <section>/results.json    classify.ClassifyResults, classify.TransferResults, audit.AuditResults, adapt.AdaptResults
    a checkpoint's metadata   checkpoint.CheckpointInfo
    what they share           common

Shares and accuracies are from 0 to 1, and what is undefined is null. A field with a default may be absent from a file
of format version 1.
"""
