; Senders outside the array. Each slow server maps a copy of the rows of its own, and a Slot is one
; of the functions of a column.

(declare-datatype Value ((value (helper Slow) (source Row) (reducer Column) (slot Slot))))
(declare-datatype Message ((message (sender Slow) (topic Label) (round Slot))))
(define-fun slow-maps ((i Slow) (v Value)) Bool (= i (helper v)))

; One message for each slow server, label and slot. It is the XOR of a term for each cell with that
; label, and goes to those cells' columns.
(define-fun carries ((m Message) (c Cell)) Bool (labelled c (topic m)))
(define-fun term ((m Message) (c Cell)) Value (value (sender m) (row c) (column c) (round m)))
