; The asymmetric scheme's rule, for every size at once.
;
; Fast, Slow and Slot are sorts of any size: a fast servers, b slow servers, and the h functions of
; one fast server. A Group is a set of fast servers, `size` counts one, and r* is any integer.

(declare-datatype Batch ((batch (helper Slow) (holders Group))))
(declare-datatype Value ((value (source Batch) (reducer Fast) (slot Slot))))
(declare-datatype Message ((message (sender Slow) (receivers Group) (round Slot))))

; Map: one batch for each slow server and group of r* fast servers, all of which map it.
(define-fun has-batch ((t Batch)) Bool (= (size (holders t)) r*))
(define-fun slow-maps ((i Slow) (t Batch)) Bool (= i (helper t)))
(define-fun fast-maps ((k Fast) (t Batch)) Bool (select (holders t) k))

; Shuffle: one message for each slow server, group of r* + 1 fast servers and slot.
(define-fun has-message ((m Message)) Bool (= (size (receivers m)) (+ r* 1)))
(define-fun receives ((k Fast) (m Message)) Bool (select (receivers m) k))

; A message is the XOR of one term for each of its receivers.
(define-fun term ((m Message) (k Fast)) Value
  (value (batch (sender m) (store (receivers m) k false)) k (round m)))
